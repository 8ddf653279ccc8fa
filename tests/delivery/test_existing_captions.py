def test_a_txt_file_never_hides_a_caption_file(cli, model, photos):
    (photos / "1.caption").write_text("Mine")
    assert cli("caption", model, photos, "--sidecar", "txt")[0] == 0
    assert sorted(file.name for file in photos.glob("*.txt")) == ["=2.txt"]


def test_sidecars_that_pass_over_a_tables_rows_get_a_warning(cli, model, photos):
    command = "caption", model, photos, "--out", photos / "review.csv"
    assert "captioned anew" not in cli(*command)[2]
    assert "3 images that have a row in the table" in cli(*command, "--sidecar", "txt")[2]
