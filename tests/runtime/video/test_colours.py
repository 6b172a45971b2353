import av
import numpy as np
import pillow_heif
import pytest

from mslg import read_image
from mslg.runtime.video.reader import open_recording

RED = (200, 50, 50)


def render_colour(directory, values, size=(64, 64), **tags):
    """Encode a video whose three planes are filled with `values`, and return its decoded RGB colour."""
    height, width = size
    with av.open(directory / "a.mp4", "w") as output:
        stream = output.add_stream("libx264", 10, tags | {"qp": "0"})
        stream.codec_context.height, stream.codec_context.width = size
        planes = np.repeat(np.uint8(values), np.array([4, 1, 1]) * height * width // 4).reshape(-1, width)
        output.mux(stream.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")) + stream.encode())
    frame = next(open_recording(directory / "a.mp4").read_frames())
    colour = frame.rgb()[32, 32]
    np.testing.assert_allclose(frame.rgb((32, 32))[16, 16], colour, atol=4)
    return colour


@pytest.mark.parametrize(
    ("values", "size", "tags"),
    [
        ((86, 113, 194), (64, 64), {"colorspace": "bt709"}),
        ((82, 111, 203), (64, 64), {"colorspace": "bt709", "color_range": "pc"}),
        ((97, 106, 194), (720, 1280), {"colorspace": "smpte170m"}),
        ((97, 106, 194), (576, 720), {}),
        ((86, 113, 194), (720, 1280), {}),
        ((91, 95, 194), (64, 64), {"colorspace": "ycgco"}),
        ((88, 91, 203), (64, 64), {"colorspace": "ycgco", "color_range": "pc"}),
    ],
)
def test_colour_matrix_comes_from_tag_or_resolution(tmp_path, values, size, tags):
    np.testing.assert_allclose(render_colour(tmp_path, values, size, **tags), RED, atol=3)


@pytest.mark.parametrize(("transfer", "values"), [("smpte2084", (93, 117, 147)), ("arib-std-b67", (91, 111, 162))])
def test_hdr_is_tone_mapped(tmp_path, transfer, values):
    # `values` is RED as converted by zimg, with reference white at 203 nits.
    colour = render_colour(tmp_path, values, colorspace="bt2020nc", color_primaries="bt2020", color_trc=transfer)
    np.testing.assert_allclose(colour, RED, atol=14)


def test_heic_image_is_rotated_by_exif_orientation(tmp_path):
    image = np.zeros((64, 96, 3), np.uint8)
    image[:, :48] = RED
    exif = b"Exif\0\0MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0"  # rotate 90° clockwise
    pillow_heif.encode("RGB", (96, 64), image.tobytes(), tmp_path / "IMG_1.HEIC", quality=95, exif=exif)
    photo = read_image(tmp_path / "IMG_1.HEIC")
    assert photo.shape == (96, 64, 3)
    np.testing.assert_allclose(photo[10, 30], RED, atol=4)
