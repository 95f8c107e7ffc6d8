"""`generate` and the libraries that call it."""

import copy
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
import torch
from transformers import (
    CompileConfig,
    DynamicCache,
    GenerationConfig,
    StaticCache,
    SuppressTokensLogitsProcessor,
    TextIteratorStreamer,
    pipeline,
)

from relit_hf import answer, predict
from tests.decoders import assert_relative_error, create_tiny_decoder
from tests.tiny import (
    assert_close,
    create_model_for_rows,
    create_tiny_backbone,
    create_tiny_model,
    make_lookup_rows,
    make_random_ids,
    randomize_readout,
)

INPUT_IDS = make_random_ids(2, 7)
PADDING_MASK = torch.tensor([[0, 0, 1, 1, 1, 1, 1], [1] * 7])
GENERATE_OPTIONS = {"max_new_tokens": 8, "eos_token_id": None, "pad_token_id": 0}


@pytest.fixture(params=["general", "deduction"])
def model(request):
    return create_tiny_model(request.param)


@pytest.mark.parametrize(
    "options", [{"num_beams": 3, "num_return_sequences": 2}, {"do_sample": True, "num_return_sequences": 3}]
)
def test_beams_and_samples_do_not_depend_on_cache(model, options):
    results = []
    for use_cache in (True, False):
        torch.manual_seed(0)
        results.append(
            model.generate(INPUT_IDS, attention_mask=PADDING_MASK, use_cache=use_cache, **options, **GENERATE_OPTIONS)
        )
    assert torch.equal(*results) and len(results[0]) == 2 * options["num_return_sequences"]


@pytest.mark.parametrize("thinking", [{}, {"thinking_steps": 3}])
def test_assisted_decoding_matches_greedy_decoding(model, thinking):
    prompt = INPUT_IDS[:1].repeat(1, 3)
    expected = model.generate(prompt, **thinking, **GENERATE_OPTIONS)
    assert torch.equal(expected, model.generate(prompt, **GENERATE_OPTIONS)) == (not thinking)
    for options in (
        {"assistant_model": create_tiny_backbone()},
        {"assistant_model": create_tiny_model("deduction")},
        {"prompt_lookup_num_tokens": 3},
    ):
        assert torch.equal(model.generate(prompt, **options, **thinking, **GENERATE_OPTIONS), expected)


def test_cache_serves_second_turn_with_interior_padding(model):
    first_turn = model.generate(INPUT_IDS, return_dict_in_generate=True, cache=DynamicCache(), **GENERATE_OPTIONS)
    input_ids = torch.cat([first_turn.sequences, make_random_ids(2, 4, seed=1)], dim=1)
    attention_mask = torch.ones_like(input_ids)
    attention_mask[0, -4:-2] = 0
    options = {"output_logits": True, "return_dict_in_generate": True, **GENERATE_OPTIONS}
    second_turn = model.generate(
        input_ids, attention_mask=attention_mask, cache=copy.deepcopy(first_turn.cache), **options
    )
    expected = model.generate(input_ids[:1, attention_mask[0].bool()], **options)
    assert_close(torch.stack(second_turn.logits)[:, :1], torch.stack(expected.logits))
    with pytest.raises(ValueError, match=r"filled with [15] thinking steps"):
        model.generate(
            input_ids, attention_mask=attention_mask, cache=first_turn.cache, thinking_steps=2, **GENERATE_OPTIONS
        )


def test_cached_context_serves_later_questions():
    model = create_model_for_rows(make_lookup_rows(4))
    input_ids = model.tokenizer(model.format_prompt("Bob is red", "Ann is blue."), return_tensors="pt").input_ids
    context_length = len(model.tokenizer("Context: Ann is blue.\nQuestion:").input_ids)
    cache = model(input_ids[:, :context_length]).cache
    assert_close(model(input_ids[:, context_length:], cache=cache).logits, model(input_ids).logits[:, context_length:])


def test_backbone_runs_each_token_once_and_skips_unused_layers():
    backbone, lengths_by_layer = create_tiny_backbone(), {0: [], 2: []}
    model = create_tiny_model("deduction", backbone)
    model.generate(INPUT_IDS, **GENERATE_OPTIONS)
    for index, lengths in lengths_by_layer.items():
        backbone.model.layers[index].mlp.register_forward_hook(
            lambda _module, _args, output, lengths=lengths: lengths.append(output.shape[1])
        )
    model.generate(INPUT_IDS, **GENERATE_OPTIONS)
    assert lengths_by_layer == {0: [7, *[1] * 7], 2: []}


def test_stop_strings_streamers_and_logits_processors_work(model):
    tokenizer, new_ids = model.tokenizer, model.generate(INPUT_IDS[:1], **GENERATE_OPTIONS)[0, 7:]
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True)
    model.generate(INPUT_IDS[:1], streamer=streamer, **GENERATE_OPTIONS)
    assert "".join(streamer) == tokenizer.decode(new_ids)
    suppressor = SuppressTokensLogitsProcessor([int(new_ids[0])])
    assert new_ids[0] not in model.generate(INPUT_IDS[:1], logits_processor=[suppressor], **GENERATE_OPTIONS)[0, 7:]
    stop_options = {
        "sequence_bias": [[tokenizer.encode(" red"), 100.0]],
        "stop_strings": ["red red"],
        "tokenizer": tokenizer,
    }
    assert tokenizer.decode(model.generate(INPUT_IDS[:1], **stop_options, **GENERATE_OPTIONS)[0, 7:]) == " red red"


def test_multi_token_choice_probabilities_match_sampling():
    model, choices = create_tiny_model(), ["very likely", "very red", "very", "not likely"]
    input_ids = model.tokenizer(model.format_prompt("Bob?"), return_tensors="pt").input_ids

    def decode_answers(sequences):
        return [
            text.strip()
            for text in model.tokenizer.batch_decode(sequences[:, input_ids.shape[1] :], skip_special_tokens=True)
        ]

    output = model.generate(
        input_ids, choices=choices, generation_config=GenerationConfig(return_dict_in_generate=True)
    )
    probabilities = output.choice_probabilities[0]
    assert (
        decode_answers(output.sequences) == [choices[probabilities.argmax()]] == answer(model, "Bob?", choices=choices)
    )
    assert decode_answers(model.generate(input_ids, choices=choices, num_beams=4)) == decode_answers(output.sequences)
    assert_close(torch.tensor(list(predict(model, ["Bob?"], choices=choices)[0].probabilities.values())), probabilities)
    torch.manual_seed(0)
    samples = decode_answers(
        model.generate(input_ids, choices=choices, do_sample=True, top_k=0, num_return_sequences=600)
    )
    assert_close(torch.tensor([samples.count(choice) / 600 for choice in choices]), probabilities, 0.06)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("Bob is red.", {}, "reads prompts of the form 'Context"),
        (None, {"cache_implementation": "static"}, "needs the dynamic cache"),
        (None, {"prefill_chunk_size": 2}, "would split the context"),
        (None, {"choices": ["True", "Maybe"]}, "cannot score 'Maybe'"),
        (None, {"choices": ["True"]}, "two or more"),
        (None, {"generation_config": GenerationConfig(thinking_steps=7)}, "to generate itself"),
        (None, {"thinking_steps": 3, "guidance_scale": 2.0}, "guidance_scale calls"),
        (None, {"num_beams": 3, "num_return_sequences": 3}, "exceeds the 2 choices"),
        (None, {"thinking_steps": 0}, "thinking_steps must be"),
        (None, {"halt_threshold": 2}, "halt_threshold must be"),
    ],
)
def test_generate_rejects_unsupported_options(prompt, options, message):
    model = create_model_for_rows(make_lookup_rows(4))
    inputs = model.tokenizer(prompt or model.format_prompt("Bob", "Ann"), return_tensors="pt")
    with pytest.raises(ValueError, match=message):
        model.generate(**inputs, **options)


def test_cache_from_bare_backbone_is_rejected(model):
    with pytest.raises(ValueError, match="without the adapter"):
        model(INPUT_IDS, cache=model.backbone(INPUT_IDS).cache)


def test_pipeline_accepts_chat():
    model, chat = create_tiny_model(), [{"role": "user", "content": "Bob is red"}]
    reply = pipeline("text-generation", model, tokenizer=model.tokenizer)(chat, max_new_tokens=4, do_sample=False)
    inputs = model.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    expected = model.tokenizer.decode(model.generate(**inputs, max_new_tokens=4)[0, -4:])
    assert reply[0]["generated_text"][-1] == {"role": "assistant", "content": expected}


def test_threads_on_shared_backbone_match_sequential_results():
    backbone = create_tiny_backbone()
    models = [create_tiny_model("general", backbone), create_tiny_model("deduction", backbone), backbone]

    def generate_ids(seed):
        if seed % 4 < 3:
            return models[seed % 4].generate(make_random_ids(1, 5 + seed, seed), **GENERATE_OPTIONS).tolist()
        with models[0].disable_adapter():
            return models[0].generate(make_random_ids(1, 5 + seed, seed), **GENERATE_OPTIONS).tolist()

    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(generate_ids, range(12))) == [generate_ids(seed) for seed in range(12)]


def test_prompt_lookup_works_where_sliding_layers_are_never_run():
    model, input_ids = (
        create_tiny_model("inference", create_tiny_backbone("mistral", sliding_window=6)),
        make_random_ids(1, 5).repeat(1, 2),
    )
    options = {"max_new_tokens": 8, "pad_token_id": 0}
    expected = model.generate(input_ids, **options, use_cache=False)
    assert torch.equal(model.generate(input_ids, **options, prompt_lookup_num_tokens=3), expected)


@pytest.mark.parametrize("choices", [["True", "False"], ["very likely", "very", "not likely"]])
@pytest.mark.parametrize("options", [{}, {"length_penalty": -2.0}, {"early_stopping": True}, {"do_sample": True}])
def test_beams_return_each_choice_once(choices, options):
    model = create_tiny_model("general")
    output = model.generate(INPUT_IDS, choices=choices, num_beams=5, num_return_sequences=len(choices), **options)
    answers = [text.strip() for text in model.tokenizer.batch_decode(output[:, 7:], skip_special_tokens=True)]
    assert sorted(answers[: len(choices)]) == sorted(answers[len(choices) :]) == sorted(choices)


def test_beams_without_enough_allowed_choices_are_rejected():
    model = create_tiny_model("general")
    options = {"bad_words_ids": [model.tokenizer.encode(" True")], "num_beams": 2, "num_return_sequences": 2}
    with pytest.raises(ValueError, match="2 of 4 beams hold no choice"):
        model.generate(INPUT_IDS, choices=["True", "False"], **options)


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "lfm2"])
@pytest.mark.parametrize("num_beams", [1, 2])
def test_static_cache_matches_dynamic_cache(model_type, num_beams):
    model = create_tiny_model("general", create_tiny_decoder(model_type))
    options = {"attention_mask": PADDING_MASK, "num_beams": num_beams, **GENERATE_OPTIONS}
    assert torch.equal(
        model.generate(INPUT_IDS, cache_implementation="static", **options), model.generate(INPUT_IDS, **options)
    )


@pytest.mark.parametrize("model_type", ["bloom", "bart"])
def test_static_cache_is_rejected_for_unsupported_backbone(model_type):
    model = create_tiny_model("general", create_tiny_decoder(model_type))
    with pytest.raises(ValueError, match=f"{model_type} backbone needs a DynamicCache"):
        model.generate(INPUT_IDS, cache_implementation="static", **GENERATE_OPTIONS)


def test_static_cache_enforces_window():
    with pytest.raises(ValueError, match="window holds 256"):
        create_tiny_model("general").generate(
            make_random_ids(1, 252), cache_implementation="static", **GENERATE_OPTIONS
        )


def test_static_cache_stays_enabled_for_one_new_token():
    model, caches = create_tiny_model("general"), []
    model.register_forward_hook(lambda _, __, output: caches.append(output.cache))
    model.generate(INPUT_IDS, cache_implementation="static", max_new_tokens=1)
    assert [type(cache) for cache in caches] == [StaticCache]


def test_compiled_decoding_uses_one_graph_for_all_adapters_and_matches_eager_decoding():
    model, graphs = create_tiny_model("general", create_tiny_backbone(num_hidden_layers=2), thinking_steps=2), []
    model.save_pretrained("original")

    def record_graph(graph, _example_inputs):
        graphs.append(graph)
        return graph.forward

    compile_config = CompileConfig(fullgraph=True, backend=record_graph, mode=None)
    compile_config._compile_all_devices = True  # Transformers otherwise compiles only on an accelerator
    options = {"attention_mask": PADDING_MASK, "halt_threshold": 0.3, **GENERATE_OPTIONS}
    outputs = []
    for name in ("default", "second", "second"):
        model.load_adapter("original", name, hotswap=name in model.adapter_names)
        model.set_adapter(name)
        randomize_readout(model)
        output = model.generate(INPUT_IDS, cache_implementation="static", compile_config=compile_config, **options)
        assert torch.equal(output, model.generate(INPUT_IDS, **options)) and len(graphs) == 1
        outputs.append(output)
    assert not any(torch.equal(*pair) for pair in pairwise(outputs))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-4), (torch.bfloat16, 0.15)])
def test_decoding_steps_match_full_pass_after_weights_change(dtype, tolerance):
    model, cache = create_tiny_model("general", create_tiny_backbone().to(dtype)), DynamicCache()
    for _ in range(2):
        with torch.no_grad():
            step_logits = [model(token_ids, cache=cache).logits for token_ids in INPUT_IDS.split(1, dim=1)]
            assert_relative_error(torch.cat(step_logits, dim=1), model(INPUT_IDS).logits, "decoded", tolerance)
        randomize_readout(model)
        cache.crop(-cache.get_seq_length())


def test_cache_from_generate_supports_backward_pass():
    model = create_tiny_model("general")
    output = model.generate(INPUT_IDS, return_dict_in_generate=True, **GENERATE_OPTIONS)
    model(output.sequences[:, -1:], cache=output.cache).logits.sum().backward()
    assert all(weight.grad.any() for weight in model.adapter.get_output_weights())


def test_cache_from_generate_supports_copy_crop_and_reset():
    """Decoding steps run in inference mode, whose tensors cannot be changed in place."""
    model = create_tiny_model("general")
    cache = model.generate(INPUT_IDS, return_dict_in_generate=True, **GENERATE_OPTIONS).cache
    expected, cropped_cache = model(INPUT_IDS).logits, copy.deepcopy(cache)
    cropped_cache.crop(4 - cache.get_seq_length())
    assert_close(model(INPUT_IDS[:, 4:], cache=cropped_cache).logits, expected[:, 4:])
    cache.reset()
    assert_close(model(INPUT_IDS, cache=cache).logits, expected)
