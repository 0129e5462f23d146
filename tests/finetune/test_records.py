"""Each layout of a chat, in each kind of file, gives the same messages or names its fault."""

import csv
import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ipu_lm.core.errors import UserError
from ipu_lm.tasks.finetune.records import ChatReader, is_trained
from tests.finetune.models import write_lines

ASKED, REPLY = 'Say "hi",\n\nplease', "Hi; 你好"
MESSAGES = [{"role": "user", "content": ASKED}, {"role": "assistant", "content": REPLY}]
LAYOUTS = {
    "messages": {"messages": MESSAGES, "id": 7},
    "capitals": {
        "Messages": [{"Role": m["role"].upper(), "Content": m["content"]} for m in MESSAGES]
    },
    "parts": {
        "messages": [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in MESSAGES]
    },
    "sharegpt": {
        "conversations": [{"from": "human", "value": ASKED}, {"from": "gpt", "value": REPLY}]
    },
    "pair": {"prompt": ASKED, "completion": REPLY},
    "columns of messages": {"prompt": MESSAGES[:1], "completion": MESSAGES[1:]},
    "alpaca": {"instruction": 'Say "hi",', "input": "please", "output": REPLY, "text": "All of it"},
    "alpaca without input": {"instruction": ASKED, "input": "", "output": REPLY},
}


def write(path, records):
    if path.endswith(".jsonl"):
        write_lines(path, records)
    elif path.endswith(".json"):
        Path(path).write_text(json.dumps(records, indent=2), "utf-8-sig")
    elif path.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    else:
        with open(path, "w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, records[0], delimiter="," if ".csv" in path else "\t")
            writer.writeheader()
            writer.writerows(records)


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "tsv", "parquet"])
def test_every_layout_gives_the_same_chat(suffix):
    for name, record in LAYOUTS.items():
        write(f"chats.{suffix}", [record] * 2)
        chats = ChatReader().read_file(f"chats.{suffix}")
        assert [chat.messages for chat in chats] == [MESSAGES] * 2, name


def test_a_prompt_that_quotes_a_chat_stays_text():
    write("pairs.csv", [{"prompt": json.dumps(MESSAGES), "completion": "Polite"}])
    assert ChatReader().read_file("pairs.csv")[0].messages[0]["content"] == json.dumps(MESSAGES)


def test_named_columns_plain_text_and_a_system_column():
    write("pairs.csv", [{"MR": ASKED, "ref": REPLY, "prompt": "Another"}])
    assert ChatReader("mr", "Ref").read_file("pairs.csv")[0].messages == MESSAGES
    write("texts.jsonl", [{"text": "One"}, {"system": "Be kind", "prompt": "Q", "completion": 4}])
    text, pair = ChatReader().read_file("texts.jsonl")
    assert (text.layout, text.messages[0]["content"]) == ("text", "One")
    assert [message["content"] for message in pair.messages] == ["Be kind", "Q", "4"]


def test_empty_completions_are_left_out_and_counted(caplog):
    write("alpaca.jsonl", [LAYOUTS["alpaca"], {"instruction": "Q", "output": ""}, {"text": " "}])
    assert len(ChatReader().read_file("alpaca.jsonl")) == 1
    assert "2 record(s). The first is alpaca.jsonl, line 2" in caplog.text


def test_replies_in_a_prompt_or_of_no_weight_are_not_trained():
    weighted = [MESSAGES[0], {**MESSAGES[1], "weight": 0}, *MESSAGES]
    split = {"prompt": [*MESSAGES, MESSAGES[0]], "completion": MESSAGES[1:]}
    write("chats.jsonl", [{"messages": weighted}, split])
    for chat in ChatReader().read_file("chats.jsonl"):
        assert [*map(is_trained, chat.messages)] == [False, False, False, True]


@pytest.mark.parametrize(
    "record, cause",
    [
        ({"messages": [{"role": "robot", "content": "Hi"}]}, "message 1: unknown role 'robot'"),
        ({"messages": MESSAGES[:1]}, "no assistant turn"),
        ({"messages": []}, "no assistant turn"),
        ({"messages": "Hello"}, "expected a list of messages"),
        ({"messages": [{"role": "user"}]}, "expected a role and a content"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "expected text"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "tool_calls are not read"),
        ({"prompt": " ", "completion": "A"}, "its prompt is empty"),
        ({"prompt": "Q", "completion": None}, "its completion is empty"),
        ({"source": "Q", "target": "A"}, "source, target; name others with --prompt_column"),
    ],
)
def test_a_bad_record_is_named(record, cause):
    write("chats.jsonl", [LAYOUTS["pair"], record])
    with pytest.raises(UserError, match=rf"^chats.jsonl, line 2.*{cause}"):
        ChatReader().read_file("chats.jsonl")


KEYS = st.sampled_from(
    ["messages", "prompt", "completion", "input", "text", "system", "role", "content", "weight"]
)
VALUES = st.recursive(
    st.sampled_from([None, True, 0, 1.5, "", "user", "Assistant", "[", "\ud800", MESSAGES]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=100, derandomize=True, deadline=None, suppress_health_check=[*HealthCheck])
@given(st.dictionaries(KEYS, VALUES, min_size=1, max_size=3))
def test_any_record_is_a_chat_with_something_to_train_or_is_refused_in_one_line(record):
    write("any.jsonl", [record])
    try:
        (chat,) = ChatReader().read_file("any.jsonl")
    except UserError as error:
        assert str(error).startswith("any.jsonl") and "\n" not in str(error)
    else:
        assert any(map(is_trained, chat.messages))
        assert all(isinstance(message["content"], str) for message in chat.messages)


@pytest.mark.parametrize("name", ["pairs.tsv", "pairs.txt"])
@pytest.mark.parametrize("header", ["", "question\tanswer\n"])
def test_columns_by_number(name, header):
    Path(name).write_text(f"{header}a\tb\nc\td\n")
    chats = ChatReader("1", "2").read_file(name)
    assert [[each["content"] for each in chat.messages] for chat in chats] == [[*"ab"], [*"cd"]]
    Path(name).write_text("0\t1\na\tb\n")
    with pytest.raises(UserError, match="both mean the column called 1"):
        ChatReader("1", "2").read_file(name)
