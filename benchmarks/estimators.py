"""each estimator's speedup over a baseline, on small and large input; one epoch each"""

from functools import partial
from itertools import batched

import bm25s
import numpy as np
from sentence_transformers import SentenceTransformer, util
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.pipeline import make_pipeline

import skctx
from benchmarks import peers, plain
from benchmarks.harness import check_agreement, format_ratio, name_parts, select_parts, time_implementations
from benchmarks.models import DISTILBERT, MINILM, SQUAD, T5, get_model
from skctx.datasets import load_squad, load_sst
from skctx.inspection import predict_entities
from skctx.retrieval import retriever_reader as retrieval

SIZES = {"small": 8, "large": 256}


def compare_vectorizers(data, options):
    """Yields (name, skctx callable, baseline callable)."""
    model, texts, words = get_model(MINILM, options), data["text"].tolist(), data["words"].tolist()
    common = {"cache": False, "device": options.device, "verbose": False}
    arrays = partial(skctx.ContextualVectorizer(model, **common).fit().transform, texts)
    frames = skctx.ContextualVectorizer(model, **common).fit().set_output(transform="pandas")
    encode = partial(peers.load_sentence_transformer(model, options.device, "float32"), batch_size=32)
    yield "ContextualVectorizer.transform | sentence-transformers", arrays, partial(encode, texts)
    yield "The same, pandas output | NumPy output", partial(frames.transform, texts), arrays

    tokens = partial(skctx.TokenVectorizer(model, **common).transform, words)
    baseline = plain.WordEncoder(model, options.device)
    check_agreement(np.vstack(tokens()), np.vstack(baseline(words, 32)))
    yield "TokenVectorizer.transform | A transformers loop", tokens, partial(baseline, words, 1)
    yield "TokenVectorizer.transform | flair's way", tokens, partial(baseline, words, 32)
    spans = partial(skctx.SpanVectorizer(model, **common).transform, [(sentence, 0) for sentence in words])
    yield "SpanVectorizer.transform | flair's way", spans, partial(baseline, words, 32)


def create_word_features(data):
    """Random features and tags, for four times as many rows as the encoders get."""
    rng, tags = np.random.default_rng(0), data["tags"].tolist() * 4
    return [rng.standard_normal((len(row), 768), dtype=np.float32) for row in tags], tags


def compare_heads(data, options):
    (X, tags), y = create_word_features(data), data["y"].tolist() * 4
    common = {"epochs": 1, "early_stopping": False, "device": options.device, "verbose": False}
    for head, targets in (skctx.RNNClassifier(**common), y), (skctx.SequenceTagger(**common), tags):
        name, lstm = type(head).__name__, plain.BiLSTM(768, head.hidden_size, targets is tags).to(options.device)
        yield f"{name}.fit | A torch BiLSTM", partial(head.fit, X, targets), partial(lstm.fit, X, targets)
        yield f"{name}.predict | A torch BiLSTM", partial(head.predict, X), partial(lstm.predict, X)


def compare_token_tagger(data, options):
    X, tags = create_word_features(data)
    tagger, ridge = skctx.TokenTagger(RidgeClassifier()), RidgeClassifier()
    yield (
        "TokenTagger.fit | Its estimator",
        partial(tagger.fit, X, tags),
        lambda: ridge.fit(np.vstack(X), np.hstack(tags)),
    )
    yield "TokenTagger.predict | Its estimator", partial(tagger.predict, X), partial(plain.predict_tags, ridge, X)


def compare_mixer(data, options):
    y = data["y"].tolist() * 4
    stack = np.random.default_rng(0).standard_normal((len(y), 13, 768), dtype=np.float32)
    mixer, linear, flat = skctx.LayerMixer(device=options.device), LogisticRegression(), stack.reshape(len(y), -1)
    yield "LayerMixer.fit | LogisticRegression", partial(mixer.fit, stack, y), partial(linear.fit, flat, y)
    yield "LayerMixer.predict | LogisticRegression", partial(mixer.predict, stack), partial(linear.predict, flat)
    mix, fixed = (
        plain.Mix(13, 768).to(options.device),
        skctx.LayerMixer(epochs=12, early_stopping=False, device=options.device),
    )
    yield "LayerMixer.fit, 12 epochs | A torch mix", partial(fixed.fit, stack, y), partial(mix.fit, stack, y, 12)
    yield "LayerMixer.predict | A torch mix", partial(fixed.predict, stack), partial(mix.predict, stack)
    yield "LayerMixer.transform | NumPy's mean", partial(mixer.transform, stack), partial(stack.mean, 1)


def compare_fine_tuners(data, options):
    texts, words, y, tags = (data[column].tolist() for column in ("text", "words", "y", "tags"))
    choices, numbers = [(text, "good", "bad") for text in texts], [float(label) for label in y]
    tasks = [
        (skctx.BertFineTuneClassifier, "SequenceClassification", plain.collate_texts, texts, y, {}),
        (skctx.BertFineTuneRegressor, "SequenceClassification", plain.collate_texts, texts, numbers, {"num_labels": 1}),
        (skctx.BertFineTuneTagger, "TokenClassification", plain.collate_tags, words, tags, {}),
        (skctx.BertFineTuneMultipleChoice, "MultipleChoice", plain.collate_choices, choices[:128], y[:128], {}),
        (skctx.DomainAdapter, "MaskedLM", plain.collate_masked, texts[:64], y[:64], {}),
    ]
    for cls, task, collate, X, targets, config in tasks:
        model = get_model(DISTILBERT if task == "MaskedLM" else MINILM, options)
        estimator = cls(model, epochs=1, precision="float32", device=options.device, verbose=False)
        estimator.set_params(**{"probe": False} if hasattr(estimator, "probe") else {})  # the peer's head is random
        load = partial(plain.FineTuner, model, task, collate, options.device, **config)
        yield (
            f"{cls.__name__}.fit | transformers, padded",
            partial(estimator.fit, X, targets),
            lambda load=load, X=X, targets=targets: load().fit(X, targets),
        )
        method = "score" if task == "MaskedLM" else "predict"
        baseline = partial(load().predict, X, targets)
        yield f"{cls.__name__}.{method} | transformers, padded", partial(getattr(estimator, method), X), baseline


def compare_few_labels(data, options):
    """FewShotClassifier.fit and entailment are in the benchmarks few_labels and zero_shot."""
    model, texts, y = get_model(MINILM, options), data["text"].tolist(), data["y"].tolist()
    encoder, classes = SentenceTransformer(model, device=options.device), ["negative", "positive"]
    few_shot = skctx.FewShotClassifier(model, epochs=1, device=options.device).fit(texts[:16], y[:16])
    linear = LogisticRegression().fit(encoder.encode(texts[:16]), y[:16])
    yield (
        "FewShotClassifier.predict | sentence-transformers, then LogisticRegression",
        partial(few_shot.predict, texts),
        lambda: linear.predict(encoder.encode(texts)),
    )
    zero_shot = skctx.ZeroShotClassifier(model, classes, template="{}", cache=False, device=options.device)
    yield (
        "ZeroShotClassifier.predict, by cosine | sentence-transformers",
        partial(zero_shot.predict, texts),
        lambda: encoder.similarity(encoder.encode(texts), encoder.encode(classes)).argmax(1),
    )


def compare_entities(data, options):
    """The features are cached, so this is the cost of splitting, of offsets and of scores."""
    texts, words = data["text"].tolist(), data["words"].tolist()
    y, tags = [[(0, len(row[0]), "X")] for row in words], [["B-X", *["O"] * (len(row) - 1)] for row in words]
    vectorizer = skctx.TokenVectorizer(get_model(MINILM, options), device=options.device)
    tagger = make_pipeline(vectorizer, skctx.SequenceTagger(epochs=1, device=options.device)).fit(words, tags)
    recognizer = skctx.EntityRecognizer(tagger).fit(texts, y)
    yield "EntityRecognizer.fit | Its tagger", partial(recognizer.fit, texts, y), partial(tagger.fit, words, tags)
    yield "EntityRecognizer.predict | Its tagger", partial(recognizer.predict, texts), partial(tagger.predict, words)
    yield "predict_entities | The same", partial(predict_entities, recognizer, texts), partial(tagger.predict, words)


def compare_documents(data, options):
    """Each document has four sentences. The peer gets them already split."""
    model, sentences = get_model(MINILM, options), data["text"].tolist()
    documents = ["\n\n".join(group) for group in batched(sentences, 4)]
    vectorizer = skctx.SentenceVectorizer(model, cache=False, device=options.device)
    encode = partial(SentenceTransformer(model, device=options.device).encode, sentences)
    yield "SentenceVectorizer.transform | sentence-transformers", partial(vectorizer.transform, documents), encode


def compare_retriever(data, options):
    """The sentences are both the documents and the queries."""
    texts, model = data["text"].tolist(), get_model(MINILM, options)
    tokenize, retriever, index = partial(bm25s.tokenize, show_progress=False), skctx.Retriever(), bm25s.BM25()
    yield (
        "Retriever.fit | bm25s",
        partial(retriever.fit, texts),
        lambda: index.index(tokenize(texts), show_progress=False),
    )
    yield (
        "Retriever.search | bm25s",
        partial(retriever.search, texts, 5),
        lambda: index.retrieve(tokenize(texts), texts, k=5, show_progress=False),
    )
    dense = skctx.Retriever(skctx.ContextualVectorizer(model, cache=False, device=options.device)).fit(texts)
    encode = partial(SentenceTransformer(model, device=options.device).encode, texts, convert_to_tensor=True)
    vectors = encode()
    yield "Retriever.fit | sentence-transformers", partial(dense.fit, texts), encode
    yield (
        "Retriever.search | sentence-transformers",
        partial(dense.search, texts, 5),
        lambda: util.semantic_search(encode(), vectors, top_k=5),
    )


def index_documents(documents, size=200):
    """bm25s on overlapping passages of words between spaces. It keeps stop words, as skctx does."""
    passages, index = [], bm25s.BM25()
    for words in (paragraph.split() for document in documents for paragraph in document.split("\n\n")):
        starts = range(0, max(len(words) - size // 4, 1), size - size // 4)
        passages += [" ".join(words[start : start + size]) for start in starts]
    index.index(bm25s.tokenize(passages, stopwords=None, show_progress=False), show_progress=False)
    return passages, index


def compare_indexing(data, options):
    """On up to 240 paragraphs of XQuAD. The reader needs the real weights."""
    if options.random_weights:
        return
    documents = load_squad(options.data / "xquad" / "xquad.en.json")["context"].unique().tolist()[: len(data)]
    retriever = skctx.RetrieverReader(skctx.BertFineTuneReader.from_pretrained(SQUAD))
    yield "RetrieverReader.fit | bm25s", partial(retriever.fit, documents), partial(index_documents, documents)


def compare_answers(data, options):
    """On up to 32 questions of XQuAD, and 64 sentences. These need the real weights."""
    if options.random_weights:
        return
    xquad = load_squad(options.data / "xquad" / "xquad.en.json")
    sample, documents = xquad.sample(min(len(data) // 2, 32), random_state=0), xquad["context"].unique().tolist()
    X, y = sample[["question", "context"]].to_numpy().tolist(), sample["answers"].tolist()
    common = {"epochs": 1, "batch_size": 32, "precision": "float32", "device": options.device, "verbose": False}
    reader, load = skctx.BertFineTuneReader(SQUAD, **common), partial(plain.Reader, SQUAD, options.device)
    yield "BertFineTuneReader.fit | transformers, padded", partial(reader.fit, X, y), lambda: load().fit(X, y)
    reader, baseline = skctx.BertFineTuneReader.from_pretrained(SQUAD).set_params(**common), load()
    yield "BertFineTuneReader.predict | transformers, padded", partial(reader.predict, X), partial(baseline.predict, X)

    retriever = skctx.RetrieverReader(reader).fit(documents := documents[: len(data)])
    (passages, index), questions = index_documents(documents), sample["question"].tolist()[:8]

    def retrieve_and_read():
        hits, _ = index.retrieve(
            bm25s.tokenize(questions, stopwords=None, show_progress=False), k=5, show_progress=False
        )
        pairs = [(question, passages[i]) for question, row in zip(questions, hits, strict=True) for i in row]
        return baseline.predict(pairs)

    yield (
        "RetrieverReader.predict | bm25s, then transformers",
        lambda: (retrieval._read_spans.cache_clear(), retriever.predict(questions)),
        retrieve_and_read,
    )

    texts = data["text"].tolist()[:64]
    prompts = [f"translate English to German: {text}" for text in texts]
    load_t5 = partial(plain.Generator, T5, options.device)
    t5 = skctx.Seq2SeqFineTuner(T5, **common)
    yield (
        "Seq2SeqFineTuner.fit | transformers, padded",
        partial(t5.fit, prompts, texts),
        lambda: load_t5().fit(prompts, texts),
    )
    t5 = skctx.Seq2SeqFineTuner.from_pretrained(T5).set_params(max_new_tokens=128, **common)
    yield (
        "Seq2SeqFineTuner.predict | transformers, padded",
        partial(t5.predict, prompts),
        partial(load_t5().predict, prompts, 128),
    )


GROUPS = name_parts(
    compare_vectorizers,
    compare_heads,
    compare_token_tagger,
    compare_mixer,
    compare_fine_tuners,
    compare_few_labels,
    compare_entities,
    compare_documents,
    compare_retriever,
    compare_indexing,
    compare_answers,
)


def main(options):
    data = load_sst(options.data / "sst", "test", n_classes=2).sample(frac=1, random_state=0)
    data["words"], data["y"] = data["text"].str.split(" "), np.arange(len(data)) % 2
    data["tags"] = data["words"].map(lambda words: [len(word) % 2 for word in words])
    print("| Method | Peer | " + " | ".join(f"{n} rows" for n in SIZES.values()) + " |")
    for group in select_parts(GROUPS, options).values():
        for small, large in zip(*(group(data[:n], options) for n in SIZES.values()), strict=True):
            cells = []
            for _, run, baseline in (small, large):
                if not cells or ".fit" not in small[0]:  # a first call loads the model
                    run(), baseline()
                seconds, _ = time_implementations({"skctx": run, "baseline": baseline}, options.repeats)
                cells.append(format_ratio(seconds["baseline"], seconds["skctx"]))
            print(f"| {small[0]} | {' | '.join(cells)} |", flush=True)
