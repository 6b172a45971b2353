// The player of the served page: it gets its video from the service, and a click on a person identifies them.
import { getPointerFractions } from "../dom.js";
import { Player } from "../player.js";
import { addParameters, fetchBlob, fetchJson, fetchText, linkWithFilter } from "./api.js";
import { captureFrame, fetchMatches, showResults } from "./search.js";

const blurSwitch = document.querySelector("#player [name=blur]");
const results = document.querySelector("#player aside");

function fetchSighting({ identity, id }) {
  return fetchJson(linkWithFilter("parts/sighting", { id: identity, sighting: id }));
}

function createBackend(sighting) {
  const isBlurred = blurSwitch.checked;
  const makeUrl = (span, path, parameters) => addParameters(`api/recordings/${span.recording}/${path}`, parameters);
  return {
    isBlurred,
    async loadSource(span) {
      const source = await fetchJson(makeUrl(span, "source", { start_s: span.fromS, end_s: span.toS }));
      return isBlurred ? { ...source, url: null, outlines: {} } : source;
    },
    fetchClip: (span, startS, endS) =>
      fetchBlob(makeUrl(span, "clip.mp4", { start_s: startS, end_s: endS, ...(isBlurred && { subject: sighting.identity }) })),
  };
}

/** Show who was clicked beside the video, which keeps its position. Someone without an outline is searched for. */
function identifyPerson(player, event) {
  const identity = event.target.closest(".outline")?.dataset.identity;
  const fractions = getPointerFractions(event, player.screen);
  player.playback.setPlaying(false);
  results.hidden = false;
  results.replaceChildren();
  showResults(results, async () =>
    identity ? fetchText(linkWithFilter("parts/identify", { id: identity })) : fetchMatches(...(await captureFrame(player.video, fractions))),
  );
}

export function startPlayer() {
  const player = new Player({
    isInteractive: true,
    loadSpans: async (sighting) => sighting.spans ?? (await fetchSighting(sighting)).spans,
    loadCrops: async (sighting) => (await fetchSighting(sighting)).crops,
    createBackend,
  });
  blurSwitch.addEventListener("change", () => player.reload());
  // Pausing keeps the outlines under the pointer until the click ends.
  player.screen.addEventListener("pointerdown", () => player.playback.setPlaying(false));
  player.screen.addEventListener("click", (event) => identifyPerson(player, event));
  player.dialog.addEventListener("close", () => {
    results.hidden = true;
    results.replaceChildren();
  });
}
