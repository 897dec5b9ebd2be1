"""The Modelfile against Ollama. REGRAFT_PEER_OLLAMA names an environment with it, and REGRAFT_PEER_CONVERTER the
source of llama.cpp, which has a collection of published chat templates."""

import base64
import io
import json
import os
import socket
import subprocess
import time
from contextlib import suppress
from urllib.error import HTTPError, URLError
from urllib.request import ProxyHandler, build_opener

import pytest
import torch
import transformers as tf
from jinja2 import TemplateError
from PIL import Image

import regraft
from support import ggufs, towers, vocabs
from support.llama_cpp import llama, peer

TOOLS, THINKING = "tools", "thinking"
FORMATS = {
    "Qwen-Qwen2.5-7B-Instruct": {TOOLS},
    "Qwen-Qwen3-0.6B": {TOOLS, THINKING},
    "Qwen3.5-4B": {THINKING},
    "meta-llama-Llama-3.1-8B-Instruct": {TOOLS},
    "meta-llama-Llama-3.2-3B-Instruct": {TOOLS},
    "google-gemma-2-2b-it": set(),
    "microsoft-Phi-3.5-mini-instruct": set(),
    "mistralai-Mistral-Nemo-Instruct-2407": set(),
    "Mistral-Small-3.2-24B-Instruct-2506": set(),
    "mistralai-Ministral-3-14B-Reasoning-2512": {TOOLS},
    "ibm-granite-granite-3.3-2B-Instruct": set(),
    "ibm-granite-granite-4.0": {TOOLS},
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": {THINKING},
    "deepseek-ai-DeepSeek-V3.1": set(),
    "GLM-4.6": {THINKING},
    "HuggingFaceTB-SmolLM3-3B": {THINKING},
    "LFM2-8B-A1B": set(),
    "openai-gpt-oss-120b": set(),
}
"""Each with what Ollama can do beyond a chat."""
SYSTEM = {"role": "system", "content": 'Be "brief" {{ .System }}.\n'}
TURNS = [
    {"role": role, "content": content}
    for role, content in zip(["user", "assistant"] * 3, [" Hi <b>é\n", "Hello. ", "2+2?", "4\n", "Sure?"], strict=False)
]
# Ollama sorts the keys of `properties` and of `arguments`.
CITY = {
    "city": {"type": "string", "description": 'A "town", <é> & {more}: x'},
    "unit": {"type": "string", "enum": ["C"]},
}
FUNCTIONS = [
    {
        "name": "weather",
        "description": "a\\b\n",
        "parameters": {"type": "object", "properties": CITY, "required": ["city"]},
    },
    {"name": "time", "description": "Now.", "parameters": {"type": "object", "properties": {}}},
]
OFFERED = [{"type": "function", "function": function} for function in FUNCTIONS]
ARGUMENTS = {"city": "São <P>, x: y", "days": [1, 2.5, {"a": None, "b": True}], "none": []}
CALL = {"type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT = {"role": "tool", "content": '{"sky": "clear"}'}


class Ollama:
    def __init__(self, home):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.address = f"127.0.0.1:{free.getsockname()[1]}"
        self.program = peer("OLLAMA") / "bin/ollama"
        self.environment = {"PATH": os.environ["PATH"], "HOME": str(home), "OLLAMA_HOST": self.address}
        self.environment |= {"OLLAMA_MODELS": str(home / "models"), "OLLAMA_NO_CLOUD": "1"}

    def ask(self, route, **request):
        try:
            with build_opener(ProxyHandler({})).open(
                f"http://{self.address}/api/{route}", json.dumps(request).encode()
            ) as reply:
                return json.load(reply)
        except HTTPError as error:
            pytest.fail(error.read().decode())

    def create(self, folder):
        command = [self.program, "create", "tried", "-f", folder / "Modelfile"]
        done = subprocess.run(command, env=self.environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    def chat(self, messages, tokens=200, **request):
        options = {"temperature": 0, "num_predict": tokens, "num_thread": 1}
        return self.ask("chat", model="tried", messages=messages, stream=False, options=options, **request)

    def prompt(self, messages, **request):
        return self.chat(messages, _debug_render_only=True, truncate=False, **request)["_debug_info"][
            "rendered_template"
        ]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    home = tmp_path_factory.mktemp("ollama")
    client = Ollama(home)
    with (home / "log").open("w") as log:
        server = subprocess.Popen([client.program, "serve"], env=client.environment, stdout=log, stderr=log)
    try:
        for _ in range(300):
            with suppress(URLError), build_opener(ProxyHandler({})).open(f"http://{client.address}"):
                break
            time.sleep(0.1)
        yield client
    finally:
        server.terminate()
        server.wait()


def published_template(name):
    return (peer("CONVERTER") / f"models/templates/{name}.jinja").read_text(encoding="utf-8")


def create(ollama, model, tokenizer, folder):
    regraft.quantize(ggufs.save(model, folder / "model", tokenizer), folder / "out", to="F32")
    ollama.create(folder / "out")


def conversations(abilities):
    yield from (
        (turns, {}) for turns in (TURNS[:1], TURNS, [SYSTEM, *TURNS[:1]], [SYSTEM, *TURNS], [SYSTEM, *TURNS[1:]])
    )
    if THINKING in abilities:
        yield from (([TURNS[0], TURNS[1] | {"thinking": "Hm."}, TURNS[2]], {"think": think}) for think in (True, False))
    if TOOLS in abilities:
        calling = CALLING | {"thinking": "Hm.\n"} if THINKING in abilities else CALLING
        twice = CALLING | {"content": "Both.", "tool_calls": [CALL, CALL]}
        for turns in (TURNS[:1], [SYSTEM, *TURNS[:1], calling, RESULT], [TURNS[0], calling, RESULT, *TURNS[1:3]]):
            yield turns, {"tools": OFFERED}
        yield [TURNS[0], twice, RESULT, RESULT], {"tools": OFFERED[:1]}


@pytest.mark.parametrize("name", FORMATS)
def test_the_prompt_is_the_models_own(name, ollama, tmp_path):
    tokenizer, compared = vocabs.donors(), 0
    tokenizer.chat_template = published_template(name)
    create(ollama, ggufs.build("llama3"), tokenizer, tmp_path)
    assert set(ollama.ask("show", model="tried")["capabilities"]) == {"completion", *FORMATS[name]}
    for turns, request in conversations(FORMATS[name]):
        theirs = [{key.replace("thinking", "reasoning_content"): part for key, part in turn.items()} for turn in turns]
        options = {key.replace("think", "enable_thinking"): value for key, value in request.items()}
        try:
            own = tokenizer.apply_chat_template(theirs, tokenize=False, add_generation_prompt=True, **options)
        except TemplateError:
            assert turns[0]["content"].strip() in ollama.prompt(turns, **request)
            continue
        assert ollama.prompt(turns, **request) == own.removeprefix(tokenizer.bos_token)  # Ollama adds that as a token.
        compared += 1
    assert compared >= 2


def test_a_reply_is_parsed_into_thoughts_and_calls(ollama, tmp_path):
    reply = '<think>\nHm.\n</think>\n\n<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    tokenizer, model = vocabs.donors(), ggufs.build("llama", attention_bias=False, mlp_bias=False, eos_token_id=None)
    tokenizer.chat_template = published_template("Qwen-Qwen3-0.6B")
    tokenizer.add_tokens([reply])
    said, embedding = tokenizer.convert_tokens_to_ids(reply), model.model.embed_tokens.weight
    with torch.no_grad():  # After any other token it says the whole reply, and then it stops.
        for parameter in (parameter for parameter in model.parameters() if parameter.ndim > 1):
            parameter.mul_(1e-3)
        embedding[:, 0], embedding[said, 0], embedding[said, 1] = 1, 0, 1
        model.lm_head.weight[said, 0] = model.lm_head.weight[tokenizer.eos_token_id, 1] = 10
    create(ollama, model, tokenizer, tmp_path)
    message = ollama.chat(TURNS[:1], tools=OFFERED)["message"]
    assert (message["thinking"].strip(), message["content"].strip()) == ("Hm.", "")
    assert [call["function"]["arguments"] for call in message["tool_calls"]] == [{"city": "Oslo"}]


def test_a_model_sees_through_its_mmproj(ollama, tmp_path, out):
    regraft.quantize(towers.save("gemma3", towers.build("gemma3"), tmp_path / "model"), out, to="F32")
    ollama.create(out)
    Image.fromarray(towers.image("gemma3")).save(png := io.BytesIO(), "png")
    images = {"images": [base64.b64encode(png.getvalue()).decode()]}
    plain, seeing = (ollama.chat([TURNS[0] | more], 1)["prompt_eval_count"] for more in ({}, images))
    assert seeing - plain >= towers.MODELS["gemma3"].settings["mm_tokens_per_image"]


@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"])
def test_a_real_model_keeps_its_system_prompt_answers_and_stops(name, ollama, published, out):
    regraft.quantize(published(name), out, to="Q8_0")
    ollama.create(out)
    tokenizer = tf.AutoTokenizer.from_pretrained(published(name))
    question = [{"role": "user", "content": "What is the capital of France?"}]
    own = tokenizer.apply_chat_template(question, tokenize=False, add_generation_prompt=True)
    assert "You are" in own
    assert ollama.prompt(question) == own
    reply = ollama.chat(question)
    assert reply["prompt_eval_count"] == len(tokenizer(own, add_special_tokens=False).input_ids)
    assert "Paris" in reply["message"]["content"]
    assert reply["done_reason"] == "stop"
    chatting = ["--jinja", "-cnv", "-st", "-n", 200, "--temp", 0, "-t", 1, "-c", 512]
    answer = llama("completion", "-m", out / "model.gguf", "-p", question[0]["content"], *chatting)
    assert "Paris" in answer
    assert "[end of text]" in answer
