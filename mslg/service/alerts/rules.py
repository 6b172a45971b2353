"""Validation of alert rules against a site's cameras and zones."""

from collections.abc import Collection, Mapping

from mslg.config import Alert, Site
from mslg.errors import MslgError
from mslg.regions import CameraRegions
from mslg.runtime.gallery.tags import parse_tag
from mslg.service.alerts.webhooks import Webhook


def validate_rules(site: Site, stored_cameras: Collection[str]) -> None:
    """Raise `MslgError` for a rule that could never match, or be sent. `stored_cameras` are those in the gallery."""
    known_cameras = sorted({*site.cameras, *stored_cameras})
    for name, rule in site.alerts.items():
        if rule.camera is not None and rule.camera not in known_cameras:
            raise MslgError(
                f"In the site file, alerts.{name} names the unknown camera {rule.camera!r}. "
                f"The cameras are: {', '.join(known_cameras[:30]) or 'none'}."
            )
        if rule.zone is not None and rule.zone not in (zones := _list_zones(site, rule)):
            raise MslgError(
                f"In the site file, alerts.{name} names the unknown zone {rule.zone!r}. "
                f"The zones of {f'camera {rule.camera}' if rule.camera else 'the site'} are: "
                f"{', '.join(zones) or 'none'}."
            )
        if rule.tag:
            parse_tag(rule.tag)
        if rule.webhook is not None:
            Webhook.from_url(rule.webhook, f"alerts.{name}.webhook")


def require_alert_zones(site: Site, new_regions: Mapping[str, CameraRegions]) -> None:
    """Raise `MslgError` if giving the site's cameras `new_regions`, by name, removes a zone that a rule needs."""
    edited_site = site.model_copy(update={"cameras": {**site.cameras, **new_regions}})
    for name, rule in site.alerts.items():
        if rule.zone is not None and rule.zone not in _list_zones(edited_site, rule):
            raise MslgError(
                f"The zone {rule.zone!r} is needed by alerts.{name}. "
                "Change that rule in the site file and restart the service, or keep the zone."
            )


def _list_zones(site: Site, rule: Alert) -> list[str]:
    cameras = site.cameras if rule.camera is None else [rule.camera]
    return sorted({zone for camera in cameras for zone in site.get_regions(camera).zones})
