"""Importing, and protecting a virtual host."""

import json

from playwright.sync_api import expect


def test_an_import_shows_problems_and_warnings_and_a_dry_run_changes_nothing(console, api, name, tmp_path):
    def send(document, *, dry_run=False):
        (file := tmp_path / "definitions.json").write_text(json.dumps(document))
        console.page.keyboard.press("Escape")
        console.press("Import")
        console.dialog.get_by_label("File").set_input_files(file)
        console.dialog.get_by_label("Dry run").set_checked(dry_run)
        console.press("Import", console.dialog)

    console.open("definitions")
    send({"queus": [], "exchanges": [{"name": "<b>x</b>", "vhost": "/", "type": "topik"}]})
    for words in ("did you mean 'queues'?", "'<b>x</b>': unknown exchange type"):
        expect(console.dialog.get_by_role("alert")).to_contain_text(words)

    for dry_run, words in ((True, "Nothing is changed"), (False, "Imported")):
        send({"shovels": [], "queues": [{"name": name, "vhost": "/"}]}, dry_run=dry_run)
        expect(console.dialog.get_by_role("status")).to_contain_text(words)
        expect(console.dialog.get_by_role("listitem")).to_have_text("the section 'shovels' is not imported")
        assert api.get(f"queues/%2F/{name}").is_success is not dry_run


def test_a_protected_virtual_host_offers_no_deletion(console, api, name):
    api.put(f"vhosts/{name}").raise_for_status()
    console.open(f"vhosts/{name}")
    delete = console.main.get_by_role("button", name="Delete", exact=True)
    for verb, buttons in (("Protect", 0), ("Lift protection", 1)):
        console.press(verb)
        console.submit(verb)
        expect(delete).to_have_count(buttons)
        assert api.get(f"vhosts/{name}").json()["protected_from_deletion"] is not bool(buttons)
