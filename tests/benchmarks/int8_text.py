"""precision="int8" on pretrained transformers, with the prose of Python's own manual as text.

python -m tests.benchmarks.int8_text accuracy|speed [--models MiniLM-L6 GPT-2 ...]
"""

import argparse
import pathlib
import re
import tempfile
import warnings
from functools import partial
from pydoc_data.topics import topics

import torch
import transformers
from torch.nn import functional

import structio
from structio.executors.onnx_runtime.session import load_runtime
from tests.benchmarks.timing import duration, print_table, side_by_side

EMBEDDERS = {
    "MiniLM-L6": "sentence-transformers/all-MiniLM-L6-v2",
    "MiniLM-L12": "sentence-transformers/all-MiniLM-L12-v2",
    "MPNet": "sentence-transformers/all-mpnet-base-v2",
    "E5": "intfloat/e5-small-v2",
}
SCORERS = {
    "classifier": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
GENERATORS = {"GPT-2": "openai-community/gpt2", "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
MODELS = EMBEDDERS | SCORERS | GENERATORS


def prose():
    """Return the manual's paragraphs that hold no code, and its sentences that hold none."""
    text = (" ".join(p.split()) for topic in topics.values() for p in topic.split("\n\n"))
    paragraphs = list(dict.fromkeys(p for p in text if re.match(r"[A-Z]", p)))
    plain = re.compile(r"[A-Z][A-Za-z ,.;'()\u2019-]{40,}\.").fullmatch
    sentences = dict.fromkeys(s for p in paragraphs for s in re.split(r"(?<=\.) (?=[A-Z])", p))
    return list(filter(plain, paragraphs)), list(filter(plain, sentences))


PARAGRAPHS, SENTENCES = prose()


class Encoder(torch.nn.Module):
    """Gives the mean of the tokens' states, or a classifier's scores."""

    def __init__(self, name):
        super().__init__()
        self.scores = name in SCORERS
        auto = "AutoModelForSequenceClassification" if self.scores else "AutoModel"
        self.model = getattr(transformers, auto).from_pretrained(MODELS[name])

    def forward(self, input_ids, attention_mask, token_type_ids=None):
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        result = self.model(input_ids, attention_mask=attention_mask, **types)
        if self.scores:
            return result.logits
        mask = attention_mask[..., None]
        return (result.last_hidden_state * mask).sum(1) / mask.sum(1)


def load(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[name])
    if name not in GENERATORS:
        return Encoder(name).eval(), tokenizer
    auto = transformers.AutoModelForCausalLM
    return auto.from_pretrained(MODELS[name], dtype=torch.float32).eval(), tokenizer


def in_int8(model, executor):
    return structio.inferenceModel(
        model, structio.Options(executor, precision="int8", dynamic=True)
    )


def accuracy(name, executors):
    model, tokenizer = load(name)
    tokenize = partial(tokenizer, padding=True, truncation=True, max_length=64, return_tensors="pt")
    if name in GENERATORS:
        ids = (
            tokenizer(" ".join(PARAGRAPHS), return_tensors="pt").input_ids[0, :2048].view(8, 1, -1)
        )
        calls = [{"input_ids": row, "labels": row, "use_cache": False} for row in ids]
    elif name == "reranker":
        # The query is the start of a sentence, which competes with the three that follow it.
        groups = [SENTENCES[i : i + 4] for i in range(0, 400, 4)]
        calls = [tokenize([" ".join(group[0].split()[:6])] * 4, group) for group in groups]
    else:
        chosen = sorted(SENTENCES[:400] if name in SCORERS else SENTENCES[:384:4], key=len)
        calls = [tokenize(chosen[i : i + 16]) for i in range(0, len(chosen), 16)]

    def results(run):
        return [run(**call).loss[None] if name in GENERATORS else run(**call) for call in calls]

    def score(actual):
        if name == "reranker":
            same = [a.argmax() == b.argmax() for a, b in zip(actual, expected, strict=True)]
            return f"the same first for {sum(same)} of {len(same)} queries"
        a, b = torch.cat(actual), torch.cat(expected)
        if name in GENERATORS:
            return f"perplexity {(a - b).mean().expm1():+.1%} from {b.mean().exp():.1f}"
        if name in SCORERS:
            return f"the same class for {(a.argmax(1) == b.argmax(1)).sum()} of {len(a)}"
        return f"mean cosine {functional.cosine_similarity(a, b).mean():.4f}"

    expected = results(model)
    return [[name, *(score(results(in_int8(model, executor))) for executor in executors)]]


def bare_sessions(name, model, call, folder):
    """Open torch's export in ONNX Runtime, as it is and after the runtime's own dynamic int8."""
    runtime = load_runtime()
    from onnxruntime.quantization import quantize_dynamic

    files = {kind: folder / f"{name}-{kind}.onnx" for kind in ("float32", "own int8")}
    if not files["own int8"].exists():
        shapes = {key: {0: "batch", 1: "tokens"} for key in call}
        exported = torch.onnx.export(model, (), kwargs=call, dynamic_shapes=shapes, verbose=False)
        exported.save(files["float32"], external_data=False)
        proto = exported.model_proto
        # The quantizer transposes some weights, and then trips over their recorded shapes.
        del proto.graph.value_info[:]
        quantize_dynamic(proto, files["own int8"], op_types_to_quantize=["MatMul", "Gemm"])
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Otherwise its threads would hold the cores while the next rival runs.
    options.add_session_config_entry("session.force_spinning_stop", "1")

    def run(session, **call):
        return session.run(None, {x.name: call[x.name].numpy() for x in session.get_inputs()})

    return {k: partial(run, runtime.InferenceSession(file, options)) for k, file in files.items()}


def speed(name, executors, folder):
    model, tokenizer = load(name)
    runs = {executor: in_int8(model, executor) for executor in executors}
    if name in GENERATORS:
        prompt = tokenizer(SENTENCES[0], return_tensors="pt")
        model.generation_config.eos_token_id = None  # So that every rival writes 32 tokens.
        settings = {"max_new_tokens": 32, "do_sample": False, **prompt}
        calls = {
            k: partial(run.generate, **settings) for k, run in {"eager": model, **runs}.items()
        }
        return [_speed_row(f"{name}, a token", side_by_side(calls, 3, 3), 32)]
    calls = []
    for batch, tokens in ((8, 128), (1, 32)):
        texts = [" ".join(PARAGRAPHS[i : i + 8]) for i in range(batch)]
        calls.append(
            dict(tokenizer(texts, truncation=True, max_length=tokens, return_tensors="pt"))
        )
    runs = bare_sessions(name, model, calls[0], folder) | runs
    return [
        _speed_row(
            "{}, {} x {}".format(name, *call["input_ids"].shape),
            side_by_side({label: partial(run, **call) for label, run in runs.items()}, 1, 5),
        )
        for call in calls
    ]


def _speed_row(label, times, count=1):
    base, *others = times.values()
    cells = [f"{duration(time / count)} ({base / time:.2f}x)" for time in others]
    return [label, duration(base / count), *[""] * ("eager" in times), *cells]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["accuracy", "speed"])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--executors", nargs="*", default=["host", "onnxruntime"])
    parser.add_argument("--exports", type=pathlib.Path, help="a folder that keeps the ONNX files")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    executors, header = arguments.executors, ["Model"]
    with torch.no_grad(), tempfile.TemporaryDirectory() as scratch:
        measure = partial(accuracy, executors=executors)
        if arguments.what == "speed":
            header += ["float32", "ONNX Runtime's int8"]
            measure = partial(
                speed, executors=executors, folder=arguments.exports or pathlib.Path(scratch)
            )
        rows = [row for name in arguments.models for row in measure(name)]
    print_table([*header, *executors], rows)


if __name__ == "__main__":
    main()
