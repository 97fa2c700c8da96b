"""A FastAPI service that embeds and reranks texts. Requests that arrive together run as one batch.

It needs `pip install fastapi uvicorn sentence-transformers`. Run as a script, it serves on a free
port of this machine, sends itself some requests and stops. To keep it running, use
`uvicorn --factory embedding_service:create_app`.
"""

import http.client
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel, Field
from sentence_transformers import CrossEncoder, SentenceTransformer

import structio

TEXTS = [
    "The kettle is on.",
    "Rain is expected over the hills by the evening, and the river may rise.",
    "The museum is closed on Mondays.",
]


class Text(BaseModel):
    text: str = Field(min_length=1)


class Search(BaseModel):
    query: str
    documents: list[str] = Field(min_length=1, max_length=100)


def pretrained():
    embedder = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    return embedder, CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device="cpu")


def create_app(models=None):
    options = structio.Options(dynamic=True, merge_calls=16)
    embedder, reranker = (structio.inferenceModel(m, options) for m in models or pretrained())
    app = FastAPI()

    # FastAPI runs each plain `def` in a thread of its own, which is all that merging needs.
    @app.post("/embed")
    def embed(body: Text) -> list[float]:
        return embedder.encode(body.text).tolist()

    @app.post("/rerank")
    def rerank(body: Search) -> list[float]:
        return reranker.predict([(body.query, text) for text in body.documents]).tolist()

    @app.get("/metrics")
    def metrics() -> dict[str, dict[str, int]]:
        infos = {"embed": embedder.cache_info(), "rerank": reranker.cache_info()}
        return {name: {**info._asdict(), "merged": info.merged} for name, info in infos.items()}

    # Warm up as clients will call: one at a time, with padding and without, and then many at once.
    texts = [Text(text=text) for text in TEXTS]
    searches = [Search(query="Rain?", documents=TEXTS[:count]) for count in (1, 2, 3)]
    for handler, bodies in ((embed, texts), (rerank, searches)):
        list(map(handler, bodies))
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(handler, bodies * 8))
    return app


def try_out(embedder, reranker):
    """Serve on a free port, and compare the answers to many clients with the models' own."""
    listener = socket.create_server(("127.0.0.1", 0))
    config = uvicorn.Config(create_app((embedder, reranker)), log_level="warning")
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],))

    def send(path, body=None):
        connection = http.client.HTTPConnection(*listener.getsockname(), timeout=60)
        headers = {"Content-Type": "application/json"}
        connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
        with connection.getresponse() as response:
            return json.load(response)

    thread.start()
    try:
        with ThreadPoolExecutor(16) as pool:
            vectors = list(pool.map(lambda text: send("/embed", {"text": text}), TEXTS * 16))
        scores = send("/rerank", {"query": "Will it rain?", "documents": TEXTS})
        counts = send("/metrics")
    finally:
        server.should_exit = True
        thread.join()
    expected = embedder.encode(TEXTS * 16), reranker.predict([("Will it rain?", t) for t in TEXTS])
    for answer, wanted in zip((vectors, scores), expected, strict=True):
        torch.testing.assert_close(torch.tensor(answer), torch.tensor(wanted), rtol=0, atol=1e-4)
    return counts


if __name__ == "__main__":
    print(try_out(*pretrained()))
