import json
import re

SHOP = ("--tools", "toolweave_harness.shop:tools")


def test_the_demo_tells_the_three_ways_apart_and_leaves_nothing_behind(process, folder):
    (folder / "tmp").mkdir()
    done = process("demo", TMPDIR=str(folder / "tmp"), PYTHONIOENCODING="ascii", COLUMNS="80")
    assert (done.returncode, done.stderr.strip()) == (0, "")
    assert "simulated" in done.stdout
    for line in (
        r"one at a time +\S+ s +correct",
        r"all at once +\S+ s +wrong: an edit was lost",
        r"toolweave +\S+ s +correct",
        r"5 ship_order +\S+ s +for the value of call 4",
        r"7 edit_file +\S+ s +for call 6: both write file:shop.txt",
        r"8 refund_order +\S+ s +for approval",
        r"8 refund_order 1001 +\.+#+",
        r"3 get_weather +\.*#+",
        r"It printed: Rain in \['Paris'\] -> .*'shipped'",
    ):
        assert re.search(line, done.stdout), line
    assert list((folder / "tmp").iterdir()) == []


def test_the_demos_batch_can_be_piped_to_run(toolweave):
    done = toolweave("run", "-", *SHOP, "--yes", turn=toolweave("demo", "--calls").stdout)
    data = {
        one["tool_call_id"]: json.loads(one["content"])["data"] for one in json.loads(done.stdout)
    }
    assert data["ship"] == {"order_id": data["order"]["order_id"], "status": "shipped"}
    assert data["hours"] == "price: 15\nopen: 8-20\n"
    assert data["refund"]["status"] == "refunded"


def test_the_shop_edits_only_its_own_files(toolweave, folder):
    (folder / "mine.txt").write_text("old")
    arguments = {"path": str(folder / "mine.txt"), "old": "old", "new": "new"}
    done = toolweave("run", "-", *SHOP, turn=[{"name": "edit_file", "arguments": arguments}])
    assert (done.exit_code, (folder / "mine.txt").read_text()) == (1, "old")
