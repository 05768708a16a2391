"""Serve an image classifier over HTTP with Ray Serve, which gathers the requests of a moment into one batch.

pip install 'tensorkiln[ray]' 'ray[serve]'
tensorkiln build resnet50.onnx --precision fp16 --shape batch=1:8:32 --preprocess 'rgb resize=crop'
python examples/serve.py resnet50.engine
curl --data-binary @photo.jpg http://127.0.0.1:8000/
"""

import argparse
import asyncio
import contextlib
import signal
from pathlib import Path

from ray import serve
from starlette.responses import JSONResponse

import tensorkiln as tk

LARGEST_BATCH = 32


@serve.deployment(max_ongoing_requests=2 * LARGEST_BATCH)
class Classifier:
    def __init__(self, engine_bytes):
        self.engine = tk.load(engine_bytes)
        self.engine.warmup()

    async def __call__(self, request):
        return await self.classify(await request.body())

    @serve.batch(max_batch_size=LARGEST_BATCH, batch_wait_timeout_s=0.005)
    async def classify(self, images):
        # A broken image fails alone, and the others of its batch get their answers.
        results = await asyncio.to_thread(list, self.engine.map(images, on_error="return"))
        return [answer(result, len(images)) for result in results]


def answer(result, batch):
    if isinstance(result, tk.InputError):
        return JSONResponse({"error": str(result)}, status_code=400)
    scores = next(iter(result.values())).ravel()
    return JSONResponse({"class": int(scores.argmax()), "score": float(scores.max()), "batch": batch})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engine", type=Path, help="an engine that was built with --preprocess")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--replicas", type=int, default=1)
    options = parser.parse_args()
    gpus = int(tk.inspect(options.engine)["device"] != "cpu")
    classifier = Classifier.options(num_replicas=options.replicas, ray_actor_options={"num_gpus": gpus})
    with tk.start_ray(), contextlib.suppress(KeyboardInterrupt):
        serve.start(http_options={"host": "127.0.0.1", "port": options.port})
        serve.run(classifier.bind(options.engine.read_bytes()))
        print(f"Serving on http://127.0.0.1:{options.port}/", flush=True)
        signal.pause()


if __name__ == "__main__":
    main()
