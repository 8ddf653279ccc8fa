def test_a_txt_file_never_hides_a_caption_file(cli, model, photos):
    (photos / "1.caption").write_text("Mine")
    assert cli("caption", model, photos, "--sidecar", "txt")[0] == 0
    assert sorted(file.name for file in photos.glob("*.txt")) == ["=2.txt"]


def test_no_sidecar_passes_over_a_tables_row(cli, model, photos):
    command = "caption", model, photos, "--out", photos / "review.csv"
    assert cli(*command)[0] == 0
    status, _, said = cli(*command, "--sidecar", "txt")
    assert status == 1 and "raycap deliver TABLE" in said and not list(photos.rglob("*.txt"))
