"""`tiltyard serve`: an OpenAI-compatible server for a language model or an encoder.

`server.py` is the entry point. A request then passes through these, in order:

- `app`: the HTTP routes, and the check of the client's key;
- `pipeline`: the queue, and every step up to the reply;
- `formats` and `requests`: the body, checked and turned into rows;
- `model_host` and `worker`: the served model, and the one thread that runs it;
- `scheduler` with `choices` for a model that writes text, or `label_batches` for one that picks labels;
- `cascade`: the threshold below which an answer is not sent, and the audit of those that are;
- `fallback`: a larger model's endpoint, which answers in the model's place;
- `replies`: the answer in OpenAI's shape.

A request that no model here can take goes through `proxy` instead. Both reach the endpoint through `upstream`, and
`monitor` counts what happens.

The two `responses_` modules translate OpenAI's Responses API to and from a chat completion.
"""
