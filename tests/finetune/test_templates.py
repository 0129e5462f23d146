"""Which tokens a chat becomes, and which of them are trained."""

from types import SimpleNamespace

import pytest
import tokenizers
import torch
import transformers
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ipu_lm.core.errors import UserError
from ipu_lm.tasks.finetune import demo
from ipu_lm.tasks.finetune.examples import make_examples, marked
from ipu_lm.tasks.finetune.records import Chat
from ipu_lm.tasks.finetune.templates import ChatEncoder

DECODER = SimpleNamespace(config=SimpleNamespace(is_encoder_decoder=False))
EACH = "{% for m in messages %}"
PROMPT = "{% if add_generation_prompt %}<|assistant|>{% endif %}"
TURN = "<|{{ m.role }}|>{{ m.content }}<|end|>"
# A template, and how it shows the chat Q1, A1, Q2, A2.
TEMPLATES = {
    "a default system turn": (
        f"<|system|>Be kind<|end|>{EACH}{TURN} {{% endfor %}}{PROMPT}",
        "<|system|>Be kind<|end|><|user|>Q1<|end|> <|assistant|>[[A1<|end|>]] "
        "<|user|>Q2<|end|> <|assistant|>[[A2<|end|>]] ",
    ),
    "generation markers that hold the header": (
        f"{EACH}{{% if m.role == 'user' %}}{TURN}{{% else %}}{{% generation %}}{TURN}"
        f"{{% endgeneration %}}{{% endif %}}{{% endfor %}}{PROMPT}",
        "<|user|>Q1<|end|><|assistant|>[[A1<|end|>]]<|user|>Q2<|end|><|assistant|>[[A2<|end|>]]",
    ),
    "no generation prompt": (
        f"{EACH}{TURN}{{% endfor %}}",
        "<|user|>Q1<|end|><|assistant|>[[A1<|end|>]]<|user|>Q2<|end|><|assistant|>[[A2<|end|>]]",
    ),
    "a last turn unlike the others": (
        f"{EACH}<|{{{{ m.role }}}}|>{{% if loop.last and m.role != 'user' %}}(think){{% endif %}}"
        f"{{{{ m.content }}}}<|end|>{{% endfor %}}{PROMPT}",
        "<|user|>Q1<|end|><|assistant|>[[A1<|end|>]]<|user|>Q2<|end|>"
        "<|assistant|>[[(think)A2<|end|>]]",
    ),
    "another token after the whole chat": (
        f"{EACH}{TURN}{{% endfor %}}"
        "{{ '<|assistant|>' if add_generation_prompt else '<|tool|>' }}",
        "<|user|>Q1<|end|><|assistant|>[[A1<|end|>]]<|user|>Q2<|end|>"
        "<|assistant|>[[A2<|end|>]]<|tool|>",
    ),
    "blanks around the reply": (
        f"{EACH}{{% if m.role == 'user' %}}[I] {{{{ m.content }}}} [/I]"
        "{% else %} {{ m.content }} <|end|>{% endif %}{% endfor %}",
        "[I] Q1 [/I] [[A1 <|end|>]][I] Q2 [/I] [[A2 <|end|>]]",
    ),
    "a token that ends the whole chat alone": (
        f"{EACH}{{{{ m.role + ':' + m.content }}}}{{% endfor %}}<|end|>",
        "user:Q1assistant:[[A1]]user:Q2assistant:[[A2<|end|>]]",
    ),
    "no token that ends a turn": (
        f"{EACH}{{{{ m.role + ':' + m.content + ';' }}}}{{% endfor %}}",
        "user:Q1;assistant:[[A1;]]user:Q2;assistant:[[A2;<|end|>]]",
    ),
}


def tokenizer_with(template=demo._TEMPLATE):
    tokenizer = transformers.AutoTokenizer.from_pretrained(demo.model_folder())
    tokenizer.chat_template, tokenizer.pad_token = template, tokenizer.eos_token
    return tokenizer


def chat_of(*texts, layout="chat"):
    roles = ("user", "assistant") * len(texts) if layout != "text" else ["assistant"]
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts)]
    return Chat(messages, "chats.jsonl, line 7", layout)


def shown(tokenizer, *chats, length=500):
    examples = make_examples(chats, ChatEncoder(tokenizer, "M", False), DECODER, length, "Training")
    return [marked(example, tokenizer) for example in examples]


@pytest.mark.parametrize("kind", TEMPLATES)
def test_each_reply_is_trained_with_its_end_token_and_nothing_else(kind):
    template, expected = TEMPLATES[kind]
    tokenizer = tokenizer_with(template)
    ids, trained = ChatEncoder(tokenizer, "M", False).encode(chat_of("Q1", "A1", "Q2", "A2"), 500)
    edges = zip([False, *trained], [*trained, False], [*map(tokenizer.decode, ids.tolist()), ""])
    text = "".join(
        "[[" * int(now > was) + "]]" * int(was > now) + token for was, now, token in edges
    )
    assert text == expected


def test_any_text_stays_text_and_only_the_replies_are_trained():
    tokenizer = tokenizer_with()
    encoder, special = ChatEncoder(tokenizer, "M", False), {*tokenizer.added_tokens_decoder}
    pieces = st.sampled_from(["<|end|>", "<|user|>", "<|", "|>", " ", "\n", "é", "猫", "sky", "{{"])
    texts = st.lists(pieces, max_size=5).map("".join)

    @settings(
        max_examples=40, derandomize=True, deadline=None, suppress_health_check=[*HealthCheck]
    )
    @given(st.lists(st.tuples(texts, texts), min_size=1, max_size=3))
    def check(turns):
        ids, trained = encoder.encode(chat_of(*(text for turn in turns for text in turn)), 500)
        assert sum(each in special for each in ids) == 4 * len(turns)
        assert tokenizer.decode(ids[trained]) == "".join(f"{reply}<|end|>" for _, reply in turns)

    check()


def test_a_token_that_opens_the_turn_is_not_trained_for_the_blank_that_it_swallows():
    tokenizer = tokenizer_with(demo._TEMPLATE.replace("<|{{ message.role }}|>", "<|go|>"))
    tokenizer.add_tokens([tokenizers.AddedToken("<|go|>", rstrip=True)], special_tokens=True)
    assert shown(tokenizer, chat_of("Q", " A")) == ["<|go|>Q<|end|><|go|>[[A<|end|>]]"]


def test_a_turns_marker_stays_text_though_it_is_not_declared_special_and_a_tag_does_not(caplog):
    header = "{{ '<U>' if m.role == 'user' else '<A><think></think>' }}"
    tokenizer = tokenizer_with(f"{EACH}{header}{{{{ m.content }}}}<|end|>{{% endfor %}}")
    tokenizer.add_tokens(["<U>", "<A>", "<think>", "</think>"])
    chat = chat_of("Say <A>", "<think>So</think><U>")
    ids, _ = ChatEncoder(tokenizer, "M", False).encode(chat, 500)
    tokens = tokenizer.convert_ids_to_tokens(ids.tolist())
    assert [tokens.count(each) for each in ("<U>", "<A>", "<think>", "</think>")] == [1, 1, 2, 2]
    assert tokenizer.decode(ids) == tokenizer.apply_chat_template(chat.messages, tokenize=False)
    shown(tokenizer, chat_of("Q", "A"), chat)
    assert "1 of 2 examples spell a special token" in caplog.text


def test_a_role_that_the_template_leaves_out_is_warned_of_once(caplog):
    messages = [{"role": "system", "content": "Be kind"}, *chat_of("Q", "A").messages]
    chats = [Chat(messages, "chats.jsonl, line 7")] * 2
    shown(tokenizer_with(), *chats)
    assert "leaves out" not in caplog.text
    shown(
        tokenizer_with(f"{{% for m in messages if m.role != 'system' %}}{TURN}{{% endfor %}}"),
        *chats,
    )
    assert caplog.text.count("line 7: the chat template of M leaves out this system message") == 1


def test_a_target_that_is_cut_starts_as_the_whole_one_does():
    """mBART starts its decoder with the target's last token."""
    tokenizer = tokenizer_with(None)
    with torch.device("meta"):
        config = transformers.MBartConfig(encoder_layers=0, decoder_layers=0, pad_token_id=0)
        model = transformers.MBartForConditionalGeneration(config)
    chats, encoder = [chat_of("Q", "0123456789", layout="pair")], ChatEncoder(tokenizer, "M", True)
    (example,) = make_examples(chats, encoder, model, 8, "Training")
    assert tokenizer.decode(example.ids) == "<|end|>0123456"
    config.pad_token_id = model.config.pad_token_id = None
    with pytest.raises(UserError, match=r"line 7: .* needs a decoder_start_token_id and a pad"):
        make_examples(chats, encoder, model, 8, "Training")


@pytest.mark.slow
def test_smollm2s_chat_has_transformers_tokens_with_its_default_system_turn():
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    chat = chat_of("What is 2 + 2?", "It is 4.", " And 3 + 3?\n", "6")
    ids, trained = ChatEncoder(tokenizer, "M", False).encode(chat, 500)
    text = tokenizer.apply_chat_template(chat.messages, tokenize=False)
    assert "system" in text and ids.tolist() == tokenizer(text)["input_ids"]
    assert tokenizer.decode(ids[trained]) == "It is 4.<|im_end|>6<|im_end|>"


def test_with_no_template_pairs_and_texts_train_and_a_chat_is_refused():
    tokenizer = tokenizer_with(None)
    pair, text = chat_of("Q:", " A", layout="pair"), chat_of("The sky", layout="text")
    assert shown(tokenizer, pair, text) == ["Q:[[ A<|end|>]]", "The[[ sky<|end|>]]"]
    with pytest.raises(UserError, match=r"line 7: M has no chat template.*prompt and completion"):
        shown(tokenizer, chat_of("Q", "A"))


@pytest.mark.parametrize("prompt, completion", [("Q:", "A"), ("Q:", " A"), ("Q: ", "A")])
def test_sentencepiece_puts_no_blank_between_a_prompt_and_its_completion(prompt, completion):
    pieces = ["</s>", "▁", "Q", ":", "A", "\n", "▁A"]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({piece: key for key, piece in enumerate(pieces)}, [("▁", "A")])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    pair = chat_of(prompt, completion, layout="pair")
    ids, trained = ChatEncoder(tokenizer, "M", False).encode(pair, 500)
    texts = ["".join(pieces[key] for key in each) for each in (ids[~trained], ids[trained])]
    assert [text.replace("▁", " ") for text in texts] == [f" {prompt}", f"{completion}</s>"]


def test_a_templates_own_refusal_names_the_record():
    tokenizer = tokenizer_with("{{ raise_exception('Roles must alternate') }}")
    with pytest.raises(UserError, match=r"line 7: .* refuses it: Roles must alternate"):
        shown(tokenizer, chat_of("Q", "A"))


def test_over_long_examples_are_cut_or_split_and_counted(caplog):
    tokenizer = tokenizer_with()
    chats = chat_of("Q", "A"), chat_of("Q", "123456789"), chat_of("123456789", "A")
    start = "<|user|>Q<|end|><|assistant|>"
    assert shown(tokenizer, *chats, length=8) == [f"{start}[[A<|end|>]]", f"{start}[[12345]]"]
    assert "2 of 3 examples are over --sequence_length 8" in caplog.text
    assert "1 with no trained token left are dropped" in caplog.text
    text = chat_of("0123456789ab", layout="text")
    assert shown(tokenizer, text, length=8) == ["0[[12345678]]", "8[[9ab<|end|>]]"]
