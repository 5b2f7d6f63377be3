"""Applying a patch to a library's source."""

import pytest

from bench.parallel.building.patches import apply_patch


def test_a_hunk_is_placed_by_its_text_or_refused(tmp_path):
    patch = tmp_path / "p.patch"
    patch.write_text("Why.\n\n--- a/f\n+++ b/f\n@@ -4,2 +4,2 @@\n a\n-b\n+c\n")
    (tmp_path / "f").write_text("a\nb\nx\nx\na\nb\n")
    apply_patch(patch, tmp_path)
    assert (tmp_path / "f").read_text() == "a\nb\nx\nx\na\nc\n"
    (tmp_path / "f").write_text("a\nx\n")
    with pytest.raises(ValueError, match="does not fit f"):
        apply_patch(patch, tmp_path)
