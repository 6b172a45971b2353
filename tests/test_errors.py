import sys

import pytest

from mslg.errors import MslgError, import_optional


@pytest.mark.parametrize(
    ("version", "library", "extra", "expected"),
    [
        ((3, 15), "onnxruntime", "cpu", "needs Python 3.12 to 3.14"),
        ((3, 15), "tensorrt", "trt", "needs Python 3.12 to 3.14"),
        ((3, 15), "ray", "ray", "needs Python 3.12 to 3.14"),
        ((3, 15), "fastapi", "serve", r'run: pip install "\.\[serve\]"'),
        ((3, 14), "ray", "ray", r'run: pip install "\.\[ray\]"'),
    ],
)
def test_missing_library_error_names_a_remedy_that_works_on_this_python(version, library, extra, expected, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(MslgError, match=expected), monkeypatch.context() as patch:
        patch.setattr(sys, "version_info", version)
        import_optional(library, extra)
