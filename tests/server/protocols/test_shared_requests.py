"""Each line of the shared requests.jsonl, in every protocol where it can occur, streamed and not."""

import json
import shutil

import jsonschema
import pytest
from llguidance import LLMatcher, LLTokenizer

from tests.chat.tagged import BARE_JSON_TEMPLATE, EFFORT_CHECK, JSON_TEMPLATE, write_tagged
from tests.running import server
from tests.server.protocols.asking import CHAT, MESSAGES, RESPONSES, ROUTES, ask, scripted, translated
from tests.server.scripts import ANSWER, GREETING, THOUGHT
from tests.toys import TEMPLATE

COVERED = set()
PORTO = [("get_weather", {"city": "Porto"})]


def case(name, routes=ROUTES):
    """The test gets `send`, which sends that line's request to a server, with any changes."""
    COVERED.add(name)
    variants = [(name, route, stream) for route in routes for stream in (False, True)]
    return pytest.mark.parametrize("send", variants, indirect=True, ids=lambda one: f"{one[1]} {one[2]}")


@pytest.fixture(scope="module")
def lines(shared):
    return {line["name"]: line for line in map(json.loads, (shared / "cases/requests.jsonl").read_text().splitlines())}


@pytest.fixture
def send(lines, request):
    name, route, stream = request.param
    line = lines[name]

    def send(api, change=lambda body: body):
        body, source = change(json.loads(json.dumps(line["body"]))), line["route"]
        if source == "/v1/completions" and route != source:
            body["messages"] = [{"role": "user", "content": body.pop("prompt")}]
        if source in ("/v1/completions", "/tokenize") and route != source:
            source = CHAT
        return ask(api, route, translated(body, source, route), stream)

    send.body = line["body"]
    return send


@pytest.fixture(scope="module")
def tiny(tiny_bf16, tmp_path_factory):
    with server(tiny_bf16, tmp_path_factory.mktemp("log") / "log") as running:
        yield running


@pytest.fixture(scope="module")
def shown(parrot):
    """For seeing a prompt under Lightning's template."""
    with scripted(parrot) as running:
        yield running


@pytest.fixture
def with_template(tmp_path):
    def start(template):
        with scripted(write_tagged(tmp_path, template)) as running:
            return running

    return start


@pytest.fixture
def qwen(shared, with_template):
    return with_template((shared / "models/Qwen3.5-27B/chat_template.jinja").read_text())


def admits(api, text):
    """Whether the grammar of the last request does."""
    matcher = LLMatcher(LLTokenizer("byte"), api.engine.request.grammar, log_level=0)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def test_every_line_has_a_test(lines):
    assert lines.keys() == COVERED


# Histories


@case("AI SDK tool loop, second step", [RESPONSES])
def test_an_item_is_found_by_its_id_or_left_out(api, shown, send):
    unknown = send(api)
    assert (unknown.text, "'rs_01' is not stored" in unknown.warnings) == (ANSWER, True)
    shown.engine.reply = f"{THOUGHT}</think>"
    id = shown.http.post(RESPONSES, json={"input": "Weather?"}).json()["output"][0]["id"]
    known = send(shown, lambda body: json.loads(json.dumps(body).replace("rs_01", id)))
    assert (known.warnings, f"<think>\n{THOUGHT}</think>" in shown.engine.prompt) == ("", True)


@case("Messages, system role after the first user turn")
def test_a_late_system_message_keeps_its_place(qwen, send):
    assert "system message" in send(qwen).warnings
    assert "List the files.<|im_end|>\n<|im_start|>user\nReminder: be brief.<|im_end|>" in qwen.engine.prompt


@case("compacted history of calls only")
def test_a_history_without_a_user_gets_an_empty_one(qwen, send):
    assert "user's turn" in send(qwen).warnings
    assert "find the weather.<|im_end|>\n<|im_start|>user\n<|im_end|>\n<|im_start|>assistant" in qwen.engine.prompt


def check_prompt(api, shown, send, part, warning):
    answer = send(api)
    assert (answer.error, warning in answer.warnings) == ("", True)
    assert answer.warnings in api.log.read_text()
    send(shown)
    assert part in shown.engine.prompt


@case("tool_reference in a result")
def test_a_tool_reference_is_text(api, shown, send):
    check_prompt(api, shown, send, "<tool_response>\n[The tool get_weather can be called.]", "tool_reference")


@case("tool_addition in a system turn")
def test_a_tool_addition_is_a_note(api, shown, send):
    check_prompt(api, shown, send, "system\n[The tool get_weather can be called from here on.]", "tool_addition")


@case("document with a plain-text source")
def test_a_text_document_is_read(api, shown, send):
    check_prompt(api, shown, send, "user\nThe rent is 500 euros.\nHello!", "")


@case("Messages, image two turns back")
def test_a_past_image_is_a_note(api, shown, send):
    check_prompt(api, shown, send, "<tool_response>\n[Left out: an image.", "an image")


@case("tool output cut inside an emoji")
def test_half_an_emoji_is_replaced(api, shown, send):
    check_prompt(api, shown, send, "build passed \ufffd\n", "U+FFFD")


@case("thinking part")
def test_a_thinking_part_is_reasoning(api, shown, send):
    assert send(api).text == GREETING
    send(shown, lambda body: body | {"chat_template_kwargs": {"truncate_history_thinking": False}})
    assert "<think>\nA greeting.</think>Hi." in shown.engine.prompt


@case("parallel results out of order")
def test_results_follow_the_order_of_their_calls(api, shown, send):
    def in_order(body):
        return body | {"messages": [*body["messages"][:2], *body["messages"][:1:-1]]}

    send(shown)
    prompt = shown.engine.prompt
    send(shown, in_order)
    assert prompt == shown.engine.prompt
    assert prompt.index("2 degrees") < prompt.index("35 degrees")
    counted = [api.http.post("/tokenize", json=body).json() for body in (send.body, in_order(send.body))]
    assert counted[0] == counted[1]


@case("continue a reply that was cut while thinking")
def test_thinking_goes_on(api, send):
    assert send(api).reasoning.startswith(" at the bottom of a well")


@case("prefill under a grammar")
def test_a_grammar_goes_on(api, send):
    answer = send(api, lambda body: body | {"max_tokens": 100, "logit_bias": {"1125": 30}})  # the token }
    assert list(json.loads('{"total":' + answer.text)) == ["total"]


@case("effort high, template knows three levels")
def test_an_effort_that_the_template_refuses_becomes_a_near_one(with_template, send):
    api = with_template(EFFORT_CHECK + JSON_TEMPLATE)
    assert "'high'" in send(api).warnings
    assert "Effort: xhigh" in api.engine.prompt


# Schemas


@case("required call, maxLength 200")
def test_a_long_string_in_a_call(api, send):
    answer = send(api)
    assert (answer.calls, answer.warnings, answer.error) == ([("read_file", {"path": "a.txt"})], "", "")


def filled_in(tiny, send, *pieces):
    """The random model is led to write these tokens, each once, and as soon as the grammar lets it."""
    ids = [tiny.http.post("/tokenize", json={"prompt": piece}).json()["tokens"] for piece in pieces]
    biases = {id: 100 - 10 * rank for rank, (id,) in enumerate(ids)}
    assert not send(tiny).error
    answer = send(tiny, lambda body: body | {"logit_bias": biases, "repetition_penalty": 100})
    jsonschema.validate(json.loads(answer.text), send.body["response_format"]["json_schema"]["schema"])
    return answer


@case("z.record: propertyNames of type string")
def test_property_names_that_forbid_nothing(tiny, send):
    assert filled_in(tiny, send, "{", "}}").warnings == ""


@case("pydantic set[str]")
def test_unique_items_is_only_a_warning(tiny, send):
    assert "uniqueItems in the property 'tags' is not enforced" in filled_in(tiny, send, "[]", "]}").warnings


@case("e-mail with lookaheads")
def test_lookaheads_are_enforced(tiny, send):
    assert filled_in(tiny, send, '"}', ".com", "@", "mail").warnings == ""


@case("named tool, optional set")
def test_only_the_one_keyword_of_a_tool_goes_unenforced(api, shown, send):
    assert "uniqueItems in the property 'tags'" in send(api).warnings
    send(shown)
    call = "<tool_call>\n<function=read_file>\n<parameter=count>\n1\n</parameter>\n</function>\n</tool_call>"
    assert admits(shown, call)
    assert not any(admits(shown, text) for text in (call.replace("count", "path"), call.replace("1", "x")))


@case("oneOf that nothing fits, strict", ["/v1/completions", *ROUTES])
def test_overlapping_one_of_is_refused_if_strict(tiny, send):
    assert "oneOf" in send(tiny).error


# Settings


@case("top-level grammar")
def test_llama_cpps_grammar(api, send):
    assert send(api).text in ("yes", "no")


@case("reasoning.effort none on chat")
def test_effort_none_in_the_other_spelling(api, send):
    answer = send(api)
    assert (answer.reasoning, answer.text, answer.warnings) == ("", GREETING, "")


@case("max_tokens -1")
def test_no_limit(api, send):
    assert send(api).text == GREETING


@case("truncation auto on a short prompt", [RESPONSES])
def test_truncation_with_nothing_to_drop(api, send):
    assert send(api).text == GREETING


@pytest.fixture(scope="module")
def penalised(smollm, tmp_path_factory):
    folder = shutil.copytree(smollm, tmp_path_factory.mktemp("penalised") / "m")
    file = folder / "generation_config.json"
    settings = json.loads(file.read_text()) | {"presence_penalty": 2, "frequency_penalty": 1}
    file.unlink()
    file.write_text(json.dumps(settings))
    with server(folder, folder.parent / "log") as running:
        yield running


UNPENALISED = {"presence_penalty": 0, "frequency_penalty": 0}


@case("penalties in generation_config.json", ["/v1/completions", *ROUTES])
def test_the_publishers_penalties_apply(penalised, send):
    asked, unpenalised = (
        send(penalised, lambda body, more=more: body | more).text
        for more in ({"presence_penalty": 2, "frequency_penalty": 1}, UNPENALISED)
    )
    assert send(penalised).text == asked != unpenalised


@case("repeat_penalty", ["/v1/completions", *ROUTES])
def test_repeat_penalty_is_repetition_penalty(penalised, send):
    theirs, ours, none = (
        send(penalised, lambda body, more=more: body | UNPENALISED | more).text
        for more in ({}, {"repeat_penalty": None, "repetition_penalty": 2.0}, {"repeat_penalty": None})
    )
    assert theirs == ours != none


# Tools


@case("Llama 3.1 call")
def test_llama_3s_form(with_template, send):
    api = with_template(BARE_JSON_TEMPLATE)
    api.engine.reply = '{"name": "get_weather", "parameters": {"city": "Porto"}}'
    answer = send(api)
    assert (answer.text, answer.calls, answer.warnings) == ("", PORTO, "")
    assert send(api, lambda body: body | {"tool_choice": "required"}).calls == PORTO
    assert admits(api, api.engine.reply)


@case("opener missing after a sentence")
def test_a_block_without_its_opener(qwen, send):
    qwen.engine.reply = (
        "</think>I will look.\n<function=get_weather>\n<parameter=city>\nPorto\n</parameter>\n</function>"
    )
    answer = send(qwen)
    assert (answer.text, answer.calls) == ("I will look.", PORTO)


@case("named tool_use template not used")
def test_the_template_for_tools_is_taken_when_there_are_some(tmp_path, send):
    (write_tagged(tmp_path) / "chat_template.jinja").unlink()
    named = [{"name": "default", "template": TEMPLATE}, {"name": "tool_use", "template": "FOR TOOLS" + JSON_TEMPLATE}]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>", "chat_template": named}))
    with scripted(tmp_path) as api:
        send(api)
        assert api.engine.prompt.startswith('FOR TOOLS[{"type": "function"')
        assert api.http.post("/tokenize", json=send.body).json()["count"] == len(api.engine.request.prompt)
        send(api, lambda body: body | {"tools": []})
        assert api.engine.prompt.startswith("<|im_start|>user")


@case("SmolLM2 template has no tools")
def test_tools_are_described_where_the_template_has_no_place(penalised, smollm, send):
    assert "no place for tools" in send(penalised).warnings
    with scripted(smollm) as api:
        api.engine.reply = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Porto"}}\n</tool_call>'
        assert send(api).calls == PORTO
        assert '"name": "get_weather"' in api.engine.prompt.partition("<|im_end|>")[0]


@case("Codex additional_tools item", [RESPONSES])
def test_additional_tools_are_offered(api, send):
    assert send(api).calls == PORTO


@case("MCP tool name with spaces")
def test_a_name_with_spaces(api, send):
    assert send(api).calls[0][0] == "Weather Desk (beta)_lookup"


def test_a_translation_to_messages_and_back_is_the_same_conversation(lines, shown):
    body = lines["compacted history of calls only"]["body"]
    ask(shown, CHAT, body)
    prompt = shown.engine.prompt
    ask(shown, CHAT, translated(translated(body, CHAT, MESSAGES), MESSAGES, CHAT))
    assert shown.engine.prompt == prompt
