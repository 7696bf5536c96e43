import threading
from contextlib import ExitStack

import openai
import pytest
from generation.test_labels import encoder, tickets

import tiltyard
from tiltyard.serving.server import opened
from tiltyard.serving.settings import ServeSettings


@pytest.fixture
def served():
    """Starts a server on a free loopback port, and returns the stock client for it."""
    with ExitStack() as stack:

        def serve(model, key="none", **options):
            server, listener = stack.enter_context(opened(ServeSettings.parse({"model": model, "port": 0, **options})))
            url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
            (thread := threading.Thread(target=server.run, args=([listener],))).start()
            stack.callback(thread.join)
            stack.callback(setattr, server, "should_exit", True)
            return stack.enter_context(openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=60))

        yield serve


@pytest.fixture(scope="session")
def ticket_encoder(tmp_path_factory):
    """The folder of an encoder that has learnt to label `tickets`."""
    folder = tmp_path_factory.mktemp("ticket_encoder")
    return tiltyard.sft(encoder(folder / "start"), tickets(60), folder / "run", holdout=0, lr=2e-3, epochs=5).out
