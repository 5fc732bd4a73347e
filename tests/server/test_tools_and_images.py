"""Servers of a model that calls tools, and of one that sees."""

import base64
import io
import json
import select
import shutil
import socket

import openai
import pytest
import torch
import transformers
from PIL import Image

import shardprep
from support.models import plain_model, random_model
from support.serving import CHAT_ML, Server, byte_tokenizer, until

TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
CALLS = [f'<tool_call>{{"name":"weather","arguments":{{"city":"{c}"}}}}</tool_call>' for c in "AB"]
GREEDY = {"model": "model", "temperature": 0}


def test_tool_calls(tmp_path):
    """The model has a token for each piece of its answer, and each token leads to the next."""
    tokenizer, model = byte_tokenizer(), random_model("qwen2", vocab_size=520)
    pieces = ["<think>Hm</think>", "Wait.", *(part for c in CALLS for part in (c[:-20], c[-20:]))]
    tokenizer.add_tokens(list(dict.fromkeys(pieces[:3] + pieces[3::2])))
    pieces[4] = f"\n{pieces[4]}"
    tokenizer.add_tokens(pieces[4])
    chain = tokenizer.encode("\n") + tokenizer.convert_tokens_to_ids(pieces) + [2]
    with torch.no_grad():
        embeddings = model.model.embed_tokens.weight
        embeddings[chain[:-1]] *= 1000
        model.lm_head.weight[chain[1:]] = embeddings[chain[:-1]]
    model.save_pretrained(tmp_path / "source")
    tokenizer.save_pretrained(tmp_path / "source")
    (tmp_path / "source/generation_config.json").write_text('{"do_sample": true, "top_k": 1}')

    with Server(shardprep.split(tmp_path / "source", 1, tmp_path / "shards")) as server:
        chat = server.ready().client().chat.completions
        asked = {"model": "model", "messages": [{"role": "user", "content": "?"}], "tools": TOOLS}
        whole = chat.create(**asked)
        with chat.stream(**asked) as stream:
            streamed = stream.get_final_completion()
        for [choice] in (whole.choices, streamed.choices):
            message, calls = choice.message, choice.message.tool_calls
            assert (message.reasoning_content, message.content) == ("Hm", "Wait.")
            assert [json.loads(call.function.arguments)["city"] for call in calls] == ["A", "B"]
            assert {call.function.name for call in calls} == {"weather"}
            assert calls[0].id != calls[1].id and choice.finish_reason == "tool_calls"

        [one] = chat.create(parallel_tool_calls=False, **asked).choices
        assert (len(one.message.tool_calls), one.finish_reason) == (1, "tool_calls")
        [none] = chat.create(tool_choice="none", **asked).choices
        assert (none.message.tool_calls, none.finish_reason) == (None, "stop")
        result = {"role": "tool", "tool_call_id": calls[0].id, "content": "Sun"}
        asked["messages"] += [whole.choices[0].message, result]
        added = "<|im_start|>assistant\nWait.[A][B]<|im_end|>\n<|im_start|>tool\nSun<|im_end|>\n"
        grown = chat.create(**asked).usage.prompt_tokens - whole.usage.prompt_tokens
        assert grown == len(tokenizer.encode(added))


def data_url(image, kind="PNG"):
    image.save(data := io.BytesIO(), kind)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(data.getvalue()).decode()}"


def showing(*urls, text="What?"):
    images = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*images, {"type": "text", "text": text}]}]


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("seeing"), random_model("llava")
    model.config.text_config.max_position_embeddings = 8192
    model.save_pretrained(folder / "source")
    sizes = {"size": {"shortest_edge": 16}, "crop_size": 16}
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil(**sizes),
        byte_tokenizer(),
        patch_size=model.config.vision_config.patch_size,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=CHAT_ML,
    )
    processor.save_pretrained(folder / "source")
    with Server(shardprep.split(folder / "source", 2, folder / "shards")) as server:
        yield server.ready(), plain_model(folder / "source"), processor


def test_images_go_through_generate_while_text_is_batched(seeing):
    server, plain, processor = seeing
    chat, answers = server.client().chat.completions, set()
    endless = {"extra_body": {"ignore_eos": True}, "stream": True, **GREEDY}
    with chat.create(messages=showing(), **endless):
        for images in ([], [Image.new("RGB", (20, 30), "red")], [Image.new("L", (9, 9), 90)] * 2):
            messages = showing(*map(data_url, images))
            text = processor.tokenizer.apply_chat_template(messages, tokenize=False)
            inputs = processor(text=[text], images=images or None, return_tensors="pt")
            expected = plain.generate(**inputs, max_new_tokens=8)[0, inputs["input_ids"].shape[1] :]
            answer = chat.create(messages=messages, max_tokens=8, **GREEDY).choices[0].message
            assert answer.content == processor.decode(expected, skip_special_tokens=True)
            answers.add(answer.content)
    assert len(answers) == 3
    until(server.is_idle)
    before = server.metric("generated_tokens_total")
    chat.create(messages=messages, **endless).close()
    until(server.is_idle)
    assert server.metric("generated_tokens_total") - before < 4000
    seeded = {"messages": messages, "model": "model", "seed": 5, "max_tokens": 6}
    assert chat.create(**seeded).choices == chat.create(**seeded).choices


def test_no_url_is_fetched_and_no_path_is_read(seeing, tmp_path):
    chat, image = seeing[0].client().chat.completions, Image.new("RGB", (9, 9))
    image.save(path := tmp_path / "image.png")
    with socket.create_server(("127.0.0.1", 0)) as own:
        for urls, cause in (
            ([f"http://127.0.0.1:{own.getsockname()[1]}/image.png"], "fetches no URL"),
            ([str(path)], "reads no file"),
            ([path.as_uri()], "reads no file"),
            ([data_url(image)[:-40]], "damaged"),
            ([data_url(image, "TIFF")], "none of PNG"),
            ([data_url(Image.new("1", (8000, 8000)))], "pixels in all"),
            ([data_url(image)] * 17, "16 images"),
        ):
            with pytest.raises(openai.BadRequestError, match=cause):
                chat.create(messages=showing(*urls), **GREEDY)
        assert not select.select([own], [], [], 0)[0]
    with pytest.raises(openai.APIStatusError):  # more placeholders than images
        chat.create(messages=showing(data_url(image), text="<image>"), **GREEDY)
    assert chat.create(messages=showing(data_url(image)), max_tokens=2, **GREEDY).choices


def test_a_model_that_pages_cannot_run(tiny, tmp_path):
    shutil.copytree(tiny("bloom"), tmp_path / "source")
    (tokenizer := byte_tokenizer()).save_pretrained(tmp_path / "source")
    ids = torch.tensor([tokenizer.encode("Hello")])
    expected = tokenizer.decode(plain_model(tiny("bloom")).generate(ids, max_new_tokens=16)[0, 5:])
    with Server(shardprep.split(tmp_path / "source", 1, tmp_path / "shards")) as server:
        assert (
            "through generate, because it computes attention in its own way" in server.ready().log
        )
        answer = server.client().completions.create(prompt="Hello", n=2, **GREEDY)
        assert [choice.text for choice in answer.choices] == [expected] * 2
