import pytest

from tests.unit.store.samples import KEY


def test_a_profile_is_made_shown_listed_and_deleted(tool, folder):
    assert tool("profile list --format json").json == []
    assignments = ["meta.role=db", "user_data=hunter2", f"public_keys.a={KEY}"]
    made = tool("profile set db --format json", *assignments)
    assert made.json["result"] == "created"
    assert tool("profile set default report_boot=true").status == 0
    assert tool("instance create one --profile db").status == 0
    (folder / "two.yaml").write_text("id: two\ndefault_profile: false")
    listed = tool("profile list --format json").json
    assert {row["name"]: row["instances"] for row in listed} == {"db": ["one"], "default": ["one"]}
    text, data = tool("profile show db").out, tool("profile show db --format json")
    assert "meta.role" in text and "hunter2" not in text + data.out
    assert (data.json["meta"], data.json["public_keys"]) == ({"role": "db"}, {"a": KEY})
    assert "project" not in text + data.out

    refused = tool("profile delete db")
    assert refused.status == 2 and "one" in refused.err
    assert tool("instance set one profiles=").status == tool("profile delete db").status == 0
    assert [path.name for path in (folder / "profiles").iterdir()] == ["default.yaml"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("set p hostname=a", "is for one machine"),
        ("set ../p meta.a=b", "a name has"),
        ("show p", "there is no profile"),
        ("delete *", "there is no profile"),
    ],
)
def test_a_mistake_writes_nothing(tool, folder, words, cause):
    result = tool(f"profile {words}")
    assert (result.status, list(folder.rglob("*.yaml"))) == (2, []) and cause in result.err
