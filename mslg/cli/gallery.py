import json
import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option, Typer

import mslg
from mslg.cli.options import Backend, Cameras, GalleryFile, Json, Model, Since, Until, parse_box

app = Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    help="List, correct, tag, enroll, forget and export a gallery's people and recordings.",
)
PersonId = Annotated[int, Argument(help="A person's id.")]
Tag = Annotated[str, Argument(help="Such as staff. Case is ignored.")]


@app.command("list")
def list_people(
    gallery: GalleryFile,
    camera: Cameras = None,
    since: Since = None,
    until: Until = None,
    as_json: Json = False,
    show_tracklets: Annotated[bool, Option("--tracklets", help="Also show the tracklets of each sighting.")] = False,
) -> None:
    """Show each person, with their tags and numbered sightings."""
    from mslg.cli.printing import format_count, format_sighting_time
    from mslg.times import format_offset

    with mslg.Gallery(gallery) as opened_gallery:
        people = opened_gallery.people(camera=camera, since=since, until=until, thumbnails=False)
        enrolled_ids = set(opened_gallery.enrolled())
    if as_json:
        # One line per person, because json.dumps with indent is many times slower.
        lines = (json.dumps(person.as_dict() | {"enrolled": person.identity in enrolled_ids}) for person in people)
        print('{"people": [', ",\n".join(lines), "]}", sep="\n")
        return
    for person in people:
        print(person.label, *(f"[{tag}]" for tag in person.tags), *["(enrolled)"] * (person.identity in enrolled_ids))
        for sighting in person.sightings:
            print(f"  sighting {sighting.id}: {format_sighting_time(sighting)}")
            for part in sighting.parts if show_tracklets else ():
                print(f"    tracklet {part.tracklet}: {format_offset(part.start_s)}-{format_offset(part.end_s)}")
    print(format_count(len(people), "person", "people"))


@app.command()
def recordings(gallery: GalleryFile, as_json: Json = False) -> None:
    """Show each file and live session, with its number, camera and time."""
    from mslg.cli.printing import format_count
    from mslg.times import format_offset, format_period

    with mslg.Gallery(gallery) as opened_gallery:
        stored_recordings = opened_gallery.recordings()
    if as_json:
        print(json.dumps({"recordings": [recording.as_dict() for recording in stored_recordings]}, indent=2))
        return
    for recording in stored_recordings:
        end = recording.get_datetime(recording.duration_s)
        period = (
            format_period(recording.start, end)
            if recording.start and end
            else f"{format_offset(recording.duration_s)} long"
        )
        print(
            f"{recording.id}: {recording.camera} {period}{'' if recording.complete else ' (unfinished)'}"
            f"  {recording.label}"
        )
    print(format_count(len(stored_recordings), "recording"))


@app.command()
def remove(
    recordings: Annotated[list[str], Argument(metavar="RECORDING...", help="Numbers, paths or file names.")],
    gallery: GalleryFile,
) -> None:
    """Delete recordings and their sightings from the gallery. The video files are not deleted."""
    from mslg.cli.printing import format_count

    with mslg.Gallery(gallery) as opened_gallery:
        print(f"Removed {format_count(opened_gallery.remove(*recordings), 'recording')}.")


@app.command()
def name(person: PersonId, name: str, gallery: GalleryFile) -> None:
    """Name a person."""
    with mslg.Gallery(gallery) as opened_gallery:
        opened_gallery.name(person, name)
    print(f"Person {person} is now {name}.")


@app.command()
def tag(person: PersonId, tag: Tag, gallery: GalleryFile) -> None:
    """Give a person a tag, by which counts exclude them or alerts select them."""
    with mslg.Gallery(gallery) as opened_gallery:
        opened_gallery.tag(person, tag)
    print(f"Tagged person {person} as {tag}.")


@app.command()
def untag(person: PersonId, tag: Tag, gallery: GalleryFile) -> None:
    """Remove a tag from a person."""
    with mslg.Gallery(gallery) as opened_gallery:
        opened_gallery.untag(person, tag)
    print(f"Removed the tag {tag} from person {person}.")


@app.command()
def enroll(
    name: str,
    photos: Annotated[list[Path], Argument(metavar="PHOTO...", help="Head-to-feet photos in the clothes to expect.")],
    gallery: Annotated[Path, Option(help="The gallery file. It is created if it does not exist.")],
    tags: Annotated[list[str] | None, Option("--tag", metavar="TAG", help="Also tag them. May be repeated.")] = None,
    box: Annotated[str | None, Option(metavar="L,T,R,B", help="The person's box in a single photo, in pixels.")] = None,
    model: Model = None,
    backend: Backend = None,
) -> None:
    """Add a person from photos, or name the stored person who matches them, so that later footage gets this name."""
    from mslg.cli.printing import format_count
    from mslg.runtime.gallery.erasures import find_person_tracklets

    person_box = parse_box(box)
    with mslg.Gallery(gallery, create=True, model=model, backend=backend) as opened_gallery:
        identity = opened_gallery.enroll(name, *photos, tags=tags or (), box=person_box)
        print(f"Enrolled {name} as person {identity}, from {format_count(len(photos), 'photo')}.")
        if find_person_tracklets(opened_gallery.database, identity):
            print(
                f"Person {identity} was already in the gallery. Check that their sightings show {name}, and move any "
                "that do not with `mslg gallery split`."
            )
        for match in opened_gallery.search_enrolled(identity):
            print(
                f"{match.label} resembles them (score {match.score:.2f}), and may be matched in their place. "
                f"If they are one person, run: mslg gallery merge {identity} {match.identity} "
                f"--gallery {shlex.quote(str(gallery))}"
            )


@app.command()
def merge(
    person: PersonId,
    others: list[int],
    gallery: GalleryFile,
    force: Annotated[
        bool, Option("--force", help="Merge even if they were in view at once, or were reviewed as different.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Show what the merge would do, and change nothing.")] = False,
) -> None:
    """Reassign the other people's sightings to the first person."""
    with mslg.Gallery(gallery) as opened_gallery:
        preview = opened_gallery.preview_merge(person, *others)
        if not dry_run:
            opened_gallery.merge(person, *others, force=force)
    label = f"person {person}" + (f" ({preview.name})" if preview.name else "")
    print(f"Would merge into {label}." if dry_run else f"Merged into {label}.")
    for identity, lost_name in preview.lost_names.items():
        print(f"Person {identity}'s name, {lost_name}, {'would be' if dry_run else 'is'} dropped.")
    for conflict in preview.conflicts if dry_run else ():
        print(f"{conflict} The merge needs --force.")


@app.command()
def split(
    person: PersonId,
    sightings: list[int],
    gallery: GalleryFile,
    from_s: Annotated[float, Option("--from", help="Move only the part after this many seconds.")] = 0,
    by_tracklet: Annotated[
        bool, Option("--tracklets", help="The ids are tracklets, from `list --tracklets`, and not sightings.")
    ] = False,
) -> None:
    """Move some of a person's sightings to a new person."""
    if by_tracklet and from_s:
        raise BadParameter("--from applies to sightings, so it cannot be combined with --tracklets.")
    with mslg.Gallery(gallery) as opened_gallery:
        if by_tracklet:
            new_id = opened_gallery.split(person, tracklets=sightings)
        else:
            new_id = opened_gallery.split(person, sightings, from_s)
    print(f"Moved to person {new_id}.")


@app.command()
def history(
    gallery: GalleryFile,
    limit: Annotated[int, Option(min=1, max=1_000_000, help="The maximum number of edits.")] = 20,
    as_json: Json = False,
) -> None:
    """Show the edits that can be undone, newest first."""
    with mslg.Gallery(gallery) as opened_gallery:
        edits = opened_gallery.history(limit)
    if as_json:
        print(json.dumps({"edits": [edit.as_dict() for edit in edits]}, indent=2))
        return
    lines = [f"{edit.id}: {edit.time.astimezone():%F %T}  {edit.description}" for edit in edits]
    print("\n".join(lines) or "There is no edit to undo.")


@app.command()
def undo(
    gallery: GalleryFile,
    edit: Annotated[int | None, Option(metavar="ID", help="Refuse unless the latest edit has this id.")] = None,
    discard: Annotated[
        bool, Option("--discard", help="Keep the edit, and drop it and its people's earlier edits from the history.")
    ] = False,
) -> None:
    """Undo the latest merge, split, review, name, tag, enrolment or zone edit. Repeat it to go further back."""
    with mslg.Gallery(gallery) as opened_gallery:
        latest_edit = opened_gallery.undo(edit, discard=discard)
    print(f"{'Discarded' if discard else 'Undid'} edit {latest_edit.id}: {latest_edit.description}")


@app.command()
def forget(
    gallery: GalleryFile,
    people: Annotated[list[int] | None, Argument(help="People's ids.")] = None,
    older_than: Annotated[
        float | None, Option(min=0, metavar="DAYS", help="Erase every sighting that is older than this.")
    ] = None,
    by_footage_time: Annotated[
        bool,
        Option("--by-footage-time", help="Use the footage's time also for sightings that earlier releases indexed."),
    ] = False,
) -> None:
    """Erase people from the gallery file. This cannot be undone."""
    from mslg.cli.printing import format_count

    if not people and older_than is None:
        raise BadParameter("give person ids, or --older-than DAYS.")
    with mslg.Gallery(gallery) as opened_gallery:
        forgotten_count = opened_gallery.forget(
            *people or [], older_than_days=older_than, by_footage_time=by_footage_time
        )
    print(f"Forgot {format_count(forgotten_count, 'person', 'people')}.")


@app.command()
def scrub(gallery: GalleryFile) -> None:
    """Rewrite the gallery file if an erasure is pending, so that no trace of it remains."""
    from mslg.runtime.gallery.database import defer_vacuum

    with defer_vacuum(Path(gallery)), mslg.Gallery(gallery) as opened_gallery:
        opened_gallery.scrub()
    print(f"No erased data remains in {gallery}.")


@app.command()
def reembed(
    gallery: GalleryFile,
    model: Annotated[str | None, Option(help="A bundle or a checkpoint. [default: the bundled model]")] = None,
    backend: Backend = None,
) -> None:
    """Recompute the gallery's embeddings from its stored crops with another model."""
    with mslg.Gallery(gallery, model=model, backend=backend) as opened_gallery:
        opened_gallery.reembed()
    print(f"{gallery} now uses {model or 'the bundled model'}.")


@app.command()
def export(gallery: GalleryFile, out: Annotated[Path, Option(help="A new directory.")]) -> None:
    """Write the people as a data set that `mslg train` fine-tunes on."""
    with mslg.Gallery(gallery) as opened_gallery:
        print(
            f"Wrote {opened_gallery.export(out):,} pictures. Next: mslg train {out} --preset finetune --out runs/mine"
        )
