// Playing the spans of one sighting in a <video>, from the files themselves or from clips that the server transcodes.
// A span is {recording, origin_s, start_s, end_s, duration_s}. `origin_s` is its recording's start on the sighting's
// time axis, and the other times are within the recording. A source is the JSON of `playback.build_source`.
// In a report, it also has the `redacted_spans` in which its file must not be played.
import { clamp } from "./dom.js";

const CLIP_DURATION_S = 5;
const EPSILON_S = 0.01;

export class MissingVideoError extends Error {}

export class Playback {
  /** The span, source and clip that the video holds, or null while it is loading. */
  current = null;
  isPlaying = true;
  #video;
  #backend;
  #spans;
  #sources = new Map();
  #clipUrls = new Map();
  #loadedUrl = null;
  #seekCount = 0;

  /**
   * `backend` has loadSource(span) and, if clips can be transcoded, fetchClip(span, startS, endS), which returns a Blob.
   * `contextS` is the footage that can be played before and after the sighting.
   */
  constructor(video, spans, backend, contextS) {
    this.#video = video;
    this.#backend = backend;
    this.#spans = spans.map((span, index) => ({
      ...span,
      fromS: index ? span.start_s : Math.max(span.start_s - contextS, 0),
      toS: index < spans.length - 1 ? span.end_s : Math.max(Math.min(span.end_s + contextS, span.duration_s), span.end_s),
    }));
    const [first, last] = [this.#spans[0], this.#spans.at(-1)];
    this.sightingS = [first.origin_s + first.start_s, last.origin_s + last.end_s];
    this.rangeS = [first.origin_s + first.fromS, last.origin_s + last.toS];
  }

  /** The position within the current recording. */
  get offsetS() {
    return this.current.clip.startS + this.#video.currentTime / this.current.clip.ratio;
  }

  /** The position on the sighting's time axis. */
  get timeS() {
    return this.current.span.origin_s + this.offsetS;
  }

  /** Show the frame at `timeS`. A later call, or `close`, cancels it. */
  async seek(timeS) {
    const seekNumber = ++this.#seekCount;
    const isCancelled = () => seekNumber !== this.#seekCount;
    const span = this.#spans.find(({ origin_s, toS }) => timeS < origin_s + toS - EPSILON_S) ?? this.#spans.at(-1);
    const offsetS = clamp(timeS - span.origin_s, span.fromS, span.toS);
    this.current = null;
    this.#video.pause();
    try {
      const source = await this.#getSource(span);
      if (isCancelled()) return;
      if (source.redacted_spans?.some(([startS, endS]) => startS < span.toS && endS > span.fromS)) {
        throw new MissingVideoError("The file shows someone who was erased. The page of `mslg serve` plays it with them blurred, and `mslg reid --annotate` writes such a copy that plays here.");
      }
      const clip = (await this.#openFile(span, source, isCancelled)) ?? (await this.#openClip(span, source, offsetS, isCancelled));
      if (isCancelled()) return;
      this.#video.currentTime = (offsetS - clip.startS) * clip.ratio;
      this.#video.playbackRate = clamp(clip.ratio, 1 / 16, 16);
      this.current = { span, source, clip };
      this.setPlaying(this.isPlaying);
    } catch (error) {
      if (!isCancelled()) throw error;
    }
  }

  setPlaying(isPlaying) {
    this.isPlaying = isPlaying;
    if (!isPlaying) this.#video.pause();
    else if (this.current) this.#video.play().catch(() => {}); // `advance` handles a decoding error
  }

  /** Move on to the next clip or span once the current one has ended. Call it on every animation frame. */
  async advance() {
    if (!this.current) return;
    const { span, source, clip } = this.current;
    if (this.#video.error) {
      if (!clip.isFile) throw new Error("This browser cannot decode the video.");
      source.isUnplayable = true;
      return this.seek(this.timeS);
    }
    if (!this.isPlaying || (this.offsetS < clip.endS && !this.#video.ended)) return;
    if (span.origin_s + clip.endS < this.rangeS[1] - 2 * EPSILON_S) return this.seek(span.origin_s + clip.endS);
    this.setPlaying(false);
  }

  close() {
    this.#seekCount += 1;
    this.current = null;
    this.#video.removeAttribute("src");
    this.#video.load();
    for (const url of this.#clipUrls.values()) url.then(URL.revokeObjectURL, () => {});
  }

  async #getSource(span) {
    if (!this.#sources.has(span)) this.#sources.set(span, await this.#backend.loadSource(span));
    return this.#sources.get(span);
  }

  /** Load the recording's own file. Return null if it cannot be played. */
  async #openFile(span, source, isCancelled) {
    if (!source.url || source.isUnplayable) return null;
    source.isUnplayable = !(await this.#loadVideo(source.blobUrl ?? source.url));
    if (isCancelled()) source.isUnplayable = false;
    if (source.isUnplayable || isCancelled()) return null;
    const { seekable } = this.#video;
    if (!source.blobUrl && !(seekable.length && seekable.end(0) > 0) && location.protocol !== "file:") {
      // A web server without range requests allows no seeking, so the whole file is needed.
      source.blobUrl = await this.#getBlobUrl(source.url, async () => (await fetch(source.url)).blob());
      return isCancelled() ? null : this.#openFile(span, source, isCancelled);
    }
    return { isFile: true, startS: 0, endS: span.toS, ratio: source.playback_ratio };
  }

  /** Load the transcoded clip that contains `offsetS`, and prefetch the next. */
  async #openClip(span, source, offsetS, isCancelled) {
    if (isCancelled()) return null;
    if (!source.has_video) {
      throw new MissingVideoError("There is no video of this sighting: it was seen live, or its file has moved or been overwritten.");
    }
    if (!this.#backend.fetchClip) {
      throw new MissingVideoError("This browser cannot play the file, or it has moved. The page of `mslg serve` plays any recording, and `mslg reid --annotate` writes a copy that plays here.");
    }
    const getUrl = (startS) =>
      this.#getBlobUrl(`${span.recording} ${startS.toFixed(2)}`, () =>
        this.#backend.fetchClip(span, startS, Math.min(startS + CLIP_DURATION_S, span.toS)),
      );
    const elapsedS = Math.max(Math.min(offsetS + EPSILON_S, span.toS - EPSILON_S) - span.fromS, 0);
    const startS = span.fromS + CLIP_DURATION_S * Math.floor(elapsedS / CLIP_DURATION_S);
    const endS = Math.min(startS + CLIP_DURATION_S, span.toS);
    const url = await getUrl(startS);
    if (isCancelled()) return null;
    if (endS < span.toS) getUrl(endS).catch(() => {}); // it is requested again when it is due
    if (!(await this.#loadVideo(url))) throw new Error("This browser cannot play H.264 video.");
    return { isFile: false, startS, endS, ratio: 1 };
  }

  #getBlobUrl(key, fetchBlob) {
    if (!this.#clipUrls.has(key)) {
      const url = fetchBlob().then(URL.createObjectURL);
      url.catch(() => this.#clipUrls.delete(key));
      this.#clipUrls.set(key, url);
    }
    return this.#clipUrls.get(key);
  }

  /** Load `url` unless it is loaded already, and return whether it has a video track that can be decoded. */
  async #loadVideo(url) {
    const video = this.#video;
    if (url !== this.#loadedUrl) {
      video.dispatchEvent(new Event("source-changing"));
      video.src = this.#loadedUrl = url;
    }
    if (!video.error && video.readyState < HTMLMediaElement.HAVE_METADATA) {
      await new Promise((resolve) => {
        for (const type of ["loadedmetadata", "error"]) video.addEventListener(type, resolve, { once: true });
      });
    }
    return !video.error && video.videoWidth > 0;
  }
}
