"""Retriever against bm25s and sentence-transformers: --only rankings or reranking on XQuAD, or scale"""

import gzip
import tracemalloc
from functools import partial

import bm25s
import numpy as np
import pandas as pd
import torch
from sentence_transformers import SentenceTransformer, util

import skctx
from benchmarks.harness import clear_default_cache, format_ratio, select_parts, time_implementations
from benchmarks.models import MINILM, RERANKER
from skctx.datasets import load_squad, load_sst
from skctx.text.segmentation import extract_terms

K, PASSAGE_COUNT, QUERY_COUNT = 10, 100_000, 1000


def load_xquad(data):
    """The paragraphs, the questions, and the position of each question's paragraph."""
    table = load_squad(data / "xquad" / "xquad.en.json")
    positions, paragraphs = pd.factorize(table["context"])
    return paragraphs.tolist(), table["question"].tolist(), positions


def search_documents(retriever, queries, k=K):
    return retriever.search(queries, k)["document"].to_numpy().reshape(len(queries), k)


def index_with_bm25s(terms):
    index = bm25s.BM25(k1=0.9, b=0.4)
    index.index(terms, show_progress=False)
    return index


def search_with_sentence_transformers(model, vectors, queries):
    hits = util.semantic_search(model.encode_query(queries, convert_to_tensor=True), vectors, top_k=K)
    return np.array([[hit["corpus_id"] for hit in row] for row in hits])


def run_rankings(options):
    """bm25s gets the same terms. Its order of equal scores is arbitrary, so its rankings are compared by score."""
    documents, queries, y = load_xquad(options.data)
    vectorizer = skctx.ContextualVectorizer(MINILM, device=options.device, long_text="truncate")
    lexical, dense = (skctx.Retriever(v).fit(documents) for v in ("bm25", vectorizer))
    find_terms = partial(extract_terms, bigrams=True)
    hits, index = lexical.search(queries, K), index_with_bm25s(list(map(find_terms, documents)))
    scores = np.array([index.get_scores(find_terms(query)) for query in queries])
    actual = np.take_along_axis(scores, hits["document"].to_numpy().reshape(-1, K), 1)
    print(f"the best {K} of bm25s: {np.isclose(actual, -np.sort(-scores)[:, :K]).all(1).mean():.1%} of the questions")
    model = SentenceTransformer(MINILM, device=options.device)
    expected = search_with_sentence_transformers(
        model, model.encode_document(documents, convert_to_tensor=True), queries
    )
    print(f"those of sentence-transformers: {(search_documents(dense, queries) == expected).all(1).mean():.1%}")
    vectorizer.set_params(long_text="window")
    for name, value in {"BM25": "bm25", "MiniLM": vectorizer, "fused": ["bm25", vectorizer]}.items():
        is_found = search_documents(skctx.Retriever(value).fit(documents), queries) == y[:, None]
        print(f"{name}: recall at 1 {is_found[:, 0].mean():.3f}, at {K} {is_found.any(1).mean():.3f}", flush=True)


def run_reranking(options):
    documents, queries, y = load_xquad(options.data)
    retriever = skctx.Retriever(reranker=RERANKER, n_candidates=5).fit(documents)
    retriever.reranker_.set_params(device=options.device)
    print(f"the best 5 of BM25, reranked: recall at 1 {np.mean(retriever.predict(queries) == y):.3f}")


def load_passages(data):
    """Distinct short texts from four data sets."""
    parts = [
        pd.read_csv(data / "goemotions" / "train.tsv", sep="\t", header=None)[0],
        pd.Series(gzip.decompress((data / "multi30k" / "train.en.gz").read_bytes()).decode().splitlines()),
        pd.Series((data / "ptb" / "ptb.train.txt").read_text(encoding="utf-8").splitlines()),
        load_sst(data / "sst")["text"],
    ]
    return pd.concat(parts).drop_duplicates().sample(PASSAGE_COUNT, random_state=0).tolist()


def compare_times(name, run, run_peer, repeats):
    seconds, _ = time_implementations({"skctx": run, "peer": run_peer}, repeats)
    times = " and ".join(f"{np.median(values):.2f} s" for values in seconds.values())
    print(f"{name}: {times}, {format_ratio(seconds['peer'], seconds['skctx'])}", flush=True)


def run_scale(options):
    """The peers run with their defaults: bm25s drops stop words, which skctx keeps."""
    passages, queries = load_passages(options.data), load_xquad(options.data)[1][:QUERY_COUNT]
    tokenize = partial(bm25s.tokenize, show_progress=False)
    lexical, index = skctx.Retriever(), index_with_bm25s(tokenize(passages))
    compare_times(
        "BM25 fit", partial(lexical.fit, passages), lambda: index_with_bm25s(tokenize(passages)), options.repeats
    )
    compare_times(
        "BM25 search",
        partial(lexical.search, queries, K),
        lambda: index.retrieve(tokenize(queries), k=K, show_progress=False),
        options.repeats,
    )
    dense = skctx.Retriever(skctx.ContextualVectorizer(MINILM, device=options.device, cache=options.cache)).fit(
        passages
    )
    fields, model = dense._index_fields[0], SentenceTransformer(MINILM, device=options.device)
    fields["vectorizer"].set_params(cache=False)  # so that every round encodes the queries
    clear_default_cache()
    run_peer = partial(
        search_with_sentence_transformers, model, torch.from_numpy(fields["vectors"]).to(options.device), queries
    )
    compare_times("MiniLM search", partial(dense.search, queries, K), run_peer, options.repeats)
    for name, retriever in {"BM25": lexical, "MiniLM": dense}.items():
        tracemalloc.start()
        retriever.search(queries, K)
        print(f"{name}: a search allocates at most {tracemalloc.get_traced_memory()[1] / 2**20:.0f} MB outside torch")
        tracemalloc.stop()


def main(options):
    parts = {"rankings": run_rankings, "reranking": run_reranking, "scale": run_scale}
    for name in select_parts(parts, options):
        parts[name](options)
