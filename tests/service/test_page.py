"""Tests of the served page in Chromium. They share one service, and each test's edits are undone after it."""

import re
from datetime import UTC, datetime
from unittest.mock import patch

import pytest
from playwright.sync_api import expect

from mslg.config import load_site
from mslg.images import encode_jpeg
from tests.support.footage import get_person_crop
from tests.support.page_site import SITE_TEXT, add_live_visits, build_site
from tests.support.serving import TOKEN, run_service

pytestmark = pytest.mark.slow
expect.set_options(timeout=20_000)

UNSAFE_NAME = """'"><img src=x onerror="window.ran=1">"""
PHONE = {"viewport": {"width": 390, "height": 844}, "has_touch": True, "is_mobile": True, "color_scheme": "dark"}
on_desktop_and_phone = pytest.mark.parametrize("page", [{}, PHONE], ids=["desktop", "dark phone"], indirect=True)
SATURDAY, SUNDAY, MONDAY = (f"since=2027-01-0{day}&until=2027-01-0{day}" for day in (2, 3, 4))


@pytest.fixture(scope="module")
def site(monday, tuesday, tmp_path_factory):
    return build_site(tmp_path_factory.mktemp("page"), monday, tuesday)


@pytest.fixture(scope="module")
def client(site):
    with run_service(site) as http_client, patch("mslg.service.jobs._SCAN_INTERVAL_S", 5):  # no directory is watched
        yield http_client


@pytest.fixture
def open_view(page, client, site):
    """Yield a function that opens a relative URL in the signed-in page."""
    page.context.request.get(f"{client.base_url}/?token={TOKEN}", max_redirects=0)
    yield lambda url: page.goto(f"{client.base_url}/{url}")
    page.goto("data:,")
    while client.get("/api/history").json()["edits"]:
        assert client.post("/api/undo").is_success or client.post("/api/undo", json={"discard": True}).is_success
    site.write_bytes(SITE_TEXT.encode())


def click_at_fraction(locator, x, y):
    box = locator.bounding_box()
    locator.click(position={"x": x * box["width"], "y": y * box["height"]})


def make_photo(person_index):
    return {"name": "a.jpg", "mimeType": "image/jpeg", "buffer": encode_jpeg(get_person_crop(person_index))}


def get_person(client, identity):
    return client.get(f"/api/people/{identity}").json()


def play_and_pause(page, selector):
    page.locator(selector).first.click()
    page.wait_for_selector(".outline.subject")
    page.keyboard.press("k")
    page.wait_for_function("() => { const video = document.querySelector('video'); return video.paused }")


def get_video_time_s(page):
    return page.eval_on_selector("video", "video => video.currentTime")


@on_desktop_and_phone
def test_first_screen_shows_counts_cameras_and_people_and_no_view_overflows(page, open_view):
    open_view("")
    expect(page.locator("#period")).to_have_text("Since Sun 3 Jan 2027 14:10")
    expect(page.locator("#visitor-count")).to_have_text("3")
    for selector in ("#visitor-count", ".camera img", "#newest .tile img"):
        expect(page.locator(selector).first).to_be_in_viewport(ratio=0.9)
    page.wait_for_function(
        "() => [...document.querySelectorAll('.camera img')].filter(i => i.naturalWidth).length == 2"
    )
    for key, title in enumerate(["People", "Search", "Review", "Counts", "Cameras", "History"], 2):
        page.keyboard.press(str(key))
        expect(page.locator("h1")).to_have_text(title)
        assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
    page.go_back()
    expect(page.locator("h1")).to_have_text("Cameras")


def test_people_are_listed_by_newest_activity_with_their_total(page, open_view):
    open_view(f"people?{SATURDAY}")
    expect(page.locator("#people-count")).to_contain_text("48 of 80 people")
    assert page.locator("article h2").all_inner_texts()[:5] == [f"Person {id}" for id in (7, 6, 5, 4, 83)]
    page.click("text=Earlier")
    expect(page.locator("#people-count")).to_contain_text("49–80 of 80 people")  # noqa: RUF001
    page.keyboard.press("1")
    expect(page.locator("#newest .tile a").first).to_have_text("Person 7")


def test_one_period_and_filter_govern_counts_sightings_and_timeline(page, open_view, client):
    client.put("/api/people/4/name", json={"name": "Zoë"})
    open_view("?since=2027-01-02&until=2027-01-03")
    expect(page.locator("#period")).to_have_text("Sat 2 Jan 2027 00:00 to Sun 3 Jan 2027 23:59:59")
    expect(page.locator("#visitor-count")).to_have_text("83")
    page.keyboard.press("/")
    page.keyboard.type("zoe")
    expect(page.locator("#visitor-count")).to_have_text("1")
    expect(page.locator("#sighting-count")).to_have_text("2")
    for selector in ("#newest .tile", ".timeline-marks .bar"):
        expect(page.locator(selector)).to_have_count(2)
    page.click("nav >> text=People")
    expect(page.locator("article h2")).to_have_text(["Person 4 (Zoë)"])
    page.select_option("#filter-period", "all")
    expect(page).to_have_url(re.compile(r"people\?period=all&text=zoe$"))


def test_reversed_period_is_reported_beside_its_fields(page, open_view):
    open_view(f"people?{MONDAY}")
    page.fill("#filter-since", "2027-01-09T10:00")
    page.click("text=Apply")
    expect(page.locator("#custom-period .note")).to_have_text("From is later than To.")
    page.reload()
    expect(page.locator("#custom-period .note")).to_have_text("From is later than To.")


@on_desktop_and_phone
def test_timeline_zooms_from_days_to_seconds_and_sets_the_period(page, open_view):
    open_view("?since=2027-01-02")
    expect(page.locator(".timeline-axis")).to_contain_text(re.compile(r"(Sun 3|Mon 4) Jan"))
    bins = page.locator(".timeline-marks .bin")
    expect(bins.first).to_be_visible()
    assert min(bins.evaluate_all("marks => marks.map(mark => mark.offsetWidth)")) >= 20
    assert sum(map(int, bins.all_inner_texts())) == 92
    page.focus(".timeline-viewport")
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")  # the first bin is camera door's
    expect(page.locator(".timeline-marks .bar:visible")).to_have_count(3)
    expect(page.locator(".timeline-axis")).to_contain_text(re.compile(r"09:00:(05|10)"))
    page.locator(".timeline-marks .bar:visible").last.click()
    expect(page.locator("#player-clock")).to_contain_text(re.compile(r"Mon 4 Jan 09:00:(09|1\d)"))
    page.keyboard.press("Escape")
    page.click("text=Use as period")
    expect(page.locator("#period")).to_have_text(re.compile(r"Mon 4 Jan 2027 08:59:5\d to 09:00:1\d"))


def test_hidden_tab_is_current_when_it_is_shown_again(page, open_view, site):
    open_view("?since=2026-12-01&until=2026-12-01")
    expect(page.locator("#visitor-count")).to_have_text("0")
    set_hidden = (
        "hidden => { Object.defineProperty(document, 'hidden', {value: hidden, configurable: true});"
        "document.dispatchEvent(new Event('visibilitychange')); }"
    )
    page.evaluate(set_hidden, True)
    [identity] = add_live_visits(site.with_name("people.db"), datetime(2026, 12, 1, 9, tzinfo=UTC), [(None, 0)])
    page.evaluate(set_hidden, False)
    expect(page.locator("#newest .tile a")).to_have_text([f"Person {identity}"])
    expect(page.locator("#visitor-count")).to_have_text("1")
    expect(page.locator(".timeline-marks .bar")).to_have_count(1)


@on_desktop_and_phone
def test_merge_of_named_people_is_previewed_and_undone(page, open_view, client):
    for identity, name in ((84, "Ada"), (85, "Bob")):
        client.put(f"/api/people/{identity}/name", json={"name": name})
    people_before = [get_person(client, identity) for identity in (84, 85)]
    open_view(f"people?{SUNDAY}")
    for identity in (84, 85):
        page.check(f"#select-{identity}")
    page.click("text=Merge selected")
    expect(page.locator("#dialog article:has(img) h2")).to_have_text(["Person 84 (Ada)", "Person 85 (Bob)"])
    expect(page.locator("#dialog")).to_contain_text("The name “Bob” is dropped.")
    page.keyboard.press("Enter")
    expect(page.locator("#content article h2")).to_have_text(["Person 86", "Person 84 (Ada)"])
    page.click("#toast [name=undo]")
    expect(page.locator("#content article")).to_have_count(3)
    assert [get_person(client, identity) for identity in (84, 85)] == people_before


def test_two_people_in_one_sighting_are_split_by_track(page, open_view, client):
    client.post("/api/people/84/merge", json={"others": [85]})
    open_view(f"person?id=85&{SUNDAY}")
    expect(page.locator("#content > .note")).to_have_text("Person 85 was merged into person 84.")
    page.click("text=2 tracks")
    page.locator("#dialog [name=tracklets]").last.check()
    page.click("#dialog >> text=Split off selected")
    expect(page.locator("#toast")).to_contain_text("Split")
    assert [sighting["end_s"] for sighting in get_person(client, 84)["sightings"]] == [2]


def test_typed_name_lists_people_by_image_and_merges_nobody(page, open_view, client):
    client.put("/api/people/86/name", json={"name": "Guard 3"})
    open_view("person?id=84")
    page.click("text=Merge with…")
    page.fill("#dialog [name=find]", "Guard 3")
    page.keyboard.press("Enter")
    expect(page.locator("#dialog .candidates button:has(img) b")).to_have_text(["Person 86 (Guard 3)"])
    assert [edit["kind"] for edit in client.get("/api/history").json()["edits"]] == ["name"]
    page.click("#dialog .candidates button")
    expect(page.locator("#dialog")).to_contain_text("They become Person 86 (Guard 3)")


def test_person_is_named_tagged_and_split_and_text_stays_text(page, open_view, client):
    open_view("person?id=2")
    expect(page.locator("#path b")).to_have_text(["door", "yard"])
    page.fill("#name", UNSAFE_NAME)
    page.keyboard.press("Enter")
    expect(page.locator("#person-label")).to_have_text(f"Person 2 ({UNSAFE_NAME})")
    page.fill("#tag", "Watch")
    page.keyboard.press("Enter")
    expect(page.locator("#tag-form .badge")).to_have_text(["watch"])
    page.locator("#sightings .selector input").first.check()
    page.click("text=Split off selected")
    expect(page.locator("#path b")).to_have_text(["door"])
    expect(page.locator("#similar article").first).to_contain_text("yard")
    page.click("nav >> text=History")
    for remaining_count in (3, 2):
        expect(page.locator(".history li")).to_have_count(remaining_count)
        page.click(".history >> text=Undo")
    expect(page.locator(".history li")).to_have_count(1)
    person = get_person(client, 2)
    assert (person["name"], person["tags"], len(person["sightings"])) == (UNSAFE_NAME, [], 2)
    open_view("")
    expect(page.locator(".timeline-marks button").first).to_be_visible()
    assert page.evaluate("window.ran") is None


def test_forget_shows_whom_it_erases_and_refuses_a_stale_question(page, open_view, client, site):
    start = datetime(2026, 11, 1, 9, tzinfo=UTC)
    first, second = add_live_visits(site.with_name("people.db"), start, [(None, 0), (None, 60)])
    open_view(f"person?id={first}")
    page.click("text=Forget…")
    expect(page.locator("#dialog .tile img")).to_have_count(1)
    client.post(f"/api/people/{first}/merge", json={"others": [second]})
    page.click("text=Forget for good")
    expect(page.locator("#dialog [role=alert]")).to_contain_text("changed")
    expect(page.locator("#dialog .tile img")).to_have_count(2)
    assert len(get_person(client, first)["sightings"]) == 2
    page.click("text=Forget for good")
    expect(page.locator("#toast")).to_contain_text("forgotten")
    assert (client.get(f"/api/people/{first}").status_code, page.locator("[name=undo]").count()) == (404, 0)


@on_desktop_and_phone
def test_review_by_keyboard_counts_skips_and_offers_an_only_sighting(page, open_view, client):
    open_view("review")
    for progress in ("1 of 3", "2 of 3, 1 skipped", "3 of 3, 2 skipped"):
        expect(page.locator("#progress")).to_have_text(progress)
        last_heading = page.locator(".pair h3").first.inner_text()
        page.keyboard.press("n")
    assert last_heading == "The only sighting of Person 3"
    expect(page.locator(".empty")).to_contain_text("3 skipped")
    page.keyboard.press("b")
    for key, label in (("d", "Person 1"), ("s", "Person 2")):
        expect(page.locator(".pair h3").last).to_have_text(label)
        assert len({side.bounding_box()["y"] for side in page.locator(".pair section").all()}) == 1
        page.keyboard.press(key)
    expect(page.locator("#progress")).to_have_text("1 of 1")
    assert [len(get_person(client, identity)["sightings"]) for identity in (1, 2)] == [1, 2]
    page.keyboard.press("u")
    expect(page.locator("#progress")).to_have_text("1 of 2")


def test_photo_search_covers_all_footage_despite_the_filter(page, open_view):
    open_view("search?camera=door")
    page.set_input_files("#photo", make_photo(2))
    expect(page.locator("#results")).to_contain_text("in all footage of all cameras")
    expect(page.locator("#results h3 + .cards article").first).to_have_attribute("data-identity", "3")


def test_description_search_states_its_scope_and_names_known_terms(page, open_view):
    open_view(f"search?{MONDAY}")
    page.click("[data-term]:text-is('black top')")
    expect(page.locator("#results > h2")).to_contain_text("on all cameras, in the period above")
    expect(page.locator("#results article[data-identity='3']")).to_be_visible()
    page.fill("#description", "tall")
    page.keyboard.press("Enter")
    expect(page.locator("#description-form .note")).to_contain_text("black top")


def test_enrolled_person_is_shown_with_the_people_who_match(page, open_view, client):
    client.put("/api/people/3/name", json={"name": "Al"})
    open_view("people")
    page.click("text=Enrol")
    page.fill("#dialog [name=name]", "Cy")
    page.fill("#dialog [name=tag]", "watch")
    page.set_input_files("#dialog [name=photos]", make_photo(2))
    page.click("#dialog button.primary")
    expect(page.locator("#person-label")).to_contain_text("(Cy)")
    expect(page.locator("#similar article").first).to_have_attribute("data-identity", "3")
    page.click("nav >> text=People")
    expect(page.locator("#absent-people article:has(img)")).to_contain_text(["watch"])


def test_h265_transport_stream_plays_with_its_clock(page, open_view):
    open_view("person?id=3")
    page.click("#sightings .tile > button")
    page.wait_for_selector(".outline.subject")
    expect(page.locator("#player-clock")).to_have_text("Mon 4 Jan 14:10:03")
    assert page.eval_on_selector("video", "video => [video.src.slice(0, 5), video.videoWidth]") == ["blob:", 480]


def test_blurred_playback_continues_across_clips(page, open_view):
    open_view("person?id=2&camera=door")
    page.route("**/playback.js", lambda route: route.fulfill(body=shorten_clips(route), content_type="text/javascript"))
    page.reload()
    play_and_pause(page, "#sightings .tile > button")
    with page.expect_response(re.compile(r"clip\.mp4\?start_s=4.*subject=2")):
        page.check("[name=blur]")
    expect(page.locator("#player-clock")).to_have_text("Mon 4 Jan 09:00:04")


def shorten_clips(route):
    return route.fetch().text().replace("CLIP_DURATION_S = 5", "CLIP_DURATION_S = 2")


@on_desktop_and_phone
def test_click_in_player_identifies_the_outlined_person_and_keeps_the_position(page, open_view):
    open_view("person?id=2&camera=door")
    play_and_pause(page, "#sightings .tile > button")
    page.click("[name=fullscreen]")
    page.wait_for_function("() => document.fullscreenElement")
    page.fill("[name=position]", "2.2")  # person 2 is passing person 1
    page.wait_for_function("() => document.querySelector('video').currentTime > 2")
    position_s, subject = get_video_time_s(page), page.locator(".outline.subject")
    for x, y in ((0.1, 0.1), (0.5, 0.5), (0.9, 0.9)):
        box = subject.bounding_box()
        point = box["x"] + x * box["width"], box["y"] + y * box["height"]
        page.touchscreen.tap(*point) if page.viewport_size["width"] < 500 else page.mouse.click(*point)
        expect(page.locator("#player aside article").first).to_have_attribute("data-identity", "2")
    click_at_fraction(page.locator(".player-screen"), 0.05, 0.05)
    expect(page.locator("#player aside")).to_have_text("Nobody was found where you clicked.")
    assert (get_video_time_s(page), subject.is_visible()) == (position_s, True)


def test_unreachable_service_gives_an_error_and_not_the_previous_video(page, open_view):
    open_view("?camera=door")
    play_and_pause(page, "#newest .tile > button")
    page.keyboard.press("Escape")
    page.route("**/*", lambda route: route.abort())
    page.locator("#newest .tile > button").nth(1).click()
    expect(page.locator("#player [role=alert]")).to_have_text(
        "The service cannot be reached. Check that it is running."
    )
    assert (page.is_visible("video"), page.get_attribute("video", "src")) == (False, None)
    expect(page.locator("#connection")).to_contain_text("This page is not up to date")
    page.unroute("**/*")
    expect(page.locator("#connection")).to_be_hidden()


def test_live_sighting_shows_its_crops_in_place_of_video(page, open_view):
    open_view(f"person?id=86&{SUNDAY}")
    page.click("#sightings .tile > button")
    expect(page.locator("#player [role=alert]")).to_contain_text("it was seen live")
    expect(page.locator("#player .crops img")).to_be_visible()


def test_sign_in_form_returns_to_the_view_and_appears_when_the_token_changes(page, client):
    page.goto(f"{client.base_url}/people?{SUNDAY}")
    page.fill("#token", "wrong")
    page.keyboard.press("Enter")
    expect(page.locator("[role=alert]")).to_have_text("That is not this service's token.")
    page.fill("#token", TOKEN)
    page.keyboard.press("Enter")
    expect(page.locator("#people-count")).to_contain_text("3 people")
    page.wait_for_load_state()
    page.context.clear_cookies()  # a restart with a new token has the same effect
    expect(page.locator("h1")).to_have_text("Sign in to mslg")
    page.goto(f"{client.base_url}/?token={TOKEN}")
    page.click("#sign-out")
    expect(page.locator("h1")).to_have_text("Sign in to mslg")


def draw_zone(page, name):
    page.check("[name=mode][value=zones]")
    for x, y in ((0.5, 0.1), (0.99, 0.1), (0.99, 0.95), (0.5, 0.95)):
        click_at_fraction(page.locator(".region-stage"), x, y)
    page.fill("#region-form [name=name]", name)


@on_desktop_and_phone
def test_zone_adds_one_line_is_counted_and_is_undone(page, open_view, site):
    open_view("cameras?name=door")
    draw_zone(page, "till")
    page.keyboard.press("Enter")
    expect(page.locator("#regions li")).to_have_count(3)
    assert re.fullmatch(re.escape(SITE_TEXT) + r"zones\.till = [^\r\n]*\r\n", site.read_bytes().decode())
    corners = [coordinate for point in load_site(site).cameras["door"].zones["till"] for coordinate in point]
    assert corners == pytest.approx([0.5, 0.1, 1, 0.1, 1, 0.95, 0.5, 0.95], abs=0.01)
    page.click("nav >> text=Counts")
    expect(page.locator("tr:has-text('till') td").nth(1)).to_have_text("2")
    page.wait_for_function("() => [...document.querySelectorAll('.heat-map')].every(image => image.naturalWidth)")
    page.click("#toast [name=undo]")
    expect(page.locator("tr:has-text('till')")).to_have_count(0)
    assert site.read_bytes().decode() == SITE_TEXT


def test_stale_zone_edit_is_refused_and_keeps_the_drawing(page, open_view, site):
    open_view("cameras?name=door")
    page.route("**/parts/version", lambda route: route.abort())  # the tab must not learn of the other edit in time
    draw_zone(page, "till")
    edited_text = SITE_TEXT + "lines.gate = [[0.8, 0], [0.8, 1]]  # by hand\r\n"
    site.write_bytes(edited_text.encode())
    page.keyboard.press("Enter")
    expect(page.locator("#region-form [role=alert]")).to_contain_text("changed elsewhere")
    assert site.read_bytes().decode() == edited_text
    expect(page.locator("#regions")).to_contain_text("gate")
    page.click("#region-form >> text=Save")
    expect(page.locator("#regions li")).to_have_count(4)
    assert site.read_bytes().decode().startswith(edited_text)


def test_double_click_removes_one_zone(page, open_view, site):
    open_view("cameras?name=door")
    page.locator("#regions button").first.hover()
    page.mouse.down()
    page.mouse.up()
    expect(page.locator("#toast")).to_contain_text('Remove zone "left"')
    page.mouse.down(click_count=2)  # the other zone's button is now under the pointer
    page.mouse.up(click_count=2)
    page.keyboard.press("u")
    expect(page.locator("#toast")).to_contain_text('Undone: Remove zone "left"')
    assert site.read_bytes().decode() == SITE_TEXT


def test_region_drawn_by_keyboard_is_ignored_at_once_and_errors_are_in_words(page, open_view):
    open_view("cameras?name=yard&camera=yard")
    page.check("[name=mode][value=ignore]")
    expect(page.locator("#region-form")).to_contain_text("What a live camera sees there meanwhile is lost for good.")
    page.click("#region-form >> text=Save")
    expect(page.locator("#region-form [role=alert]")).to_have_text(
        "A region needs three or more points that are not in a row."
    )
    page.focus(".region-stage")
    for key, count in (("ArrowUp", 10), ("ArrowRight", 10), ("ArrowDown", 20), ("ArrowLeft", 10)):
        for _ in range(count):
            page.keyboard.press(key)
        page.keyboard.press("Enter")
    page.click("#region-form >> text=Save")
    expect(page.locator("#regions")).to_contain_text("ignored region 1")
    page.click("nav >> text=Overview")
    expect(page.locator("#newest .tile a")).to_have_text(["Person 2"])
    expect(page.locator("#visitor-count")).to_have_text("1")


def test_errors_name_no_path_and_no_command(page, open_view, client, site):
    reply = client.get("/parts/forget?id=999", headers={"X-Mslg-Page": "1"})
    assert reply.json()["detail"] == "The gallery has no person 999."
    open_view("person?id=first")
    expect(page.locator("[role=alert]")).to_have_text("This address is incomplete or mistyped.")
    site.write_text("[cameras")
    open_view("")
    expect(page.locator("#content > .note")).to_contain_text("Site file: The site file: not valid TOML")
