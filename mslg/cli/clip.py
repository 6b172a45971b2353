from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import mslg
from mslg.cli.options import Cameras, Since, Site, SiteGallery, Until


def clip(
    person: Annotated[int, Argument(help="A person's id.")],
    gallery: SiteGallery = None,
    out: Annotated[Path | None, Option(help="A new MP4 file. [default: person-ID.mp4]")] = None,
    blur: Annotated[bool, Option(help="Blur everything but the person.")] = True,
    camera: Cameras = None,
    since: Since = None,
    until: Until = None,
    site: Site = None,
) -> None:
    """Write one video of a person's sightings, in order, with camera and time."""
    out = out or Path(f"person-{person}.mp4")
    with mslg.Gallery(gallery, site=site) as opened_gallery:
        duration_s = opened_gallery.clip(person, out, blur=blur, camera=camera, since=since, until=until)
    print(f"Wrote {out}, {duration_s:.1f} s long.")
