"""What to tell a client that asks for a route which other servers have."""

import re

_ELSEWHERE = "Point the client at another server for that."
_KNOWN = {
    r"(/v1|/v2|/api)?/(embeddings?|embed|pooling)": f"Leyden only generates text, and has no embeddings. {_ELSEWHERE}",
    r"(/v1|/v2)?/(rerank|reranking|score|classify)": f"Leyden has no reranking or classification. {_ELSEWHERE}",
    r"/v1/(audio|images|videos|realtime)(/.*)?": f"Leyden reads and writes only text. {_ELSEWHERE}",
    r"/v1/moderations": f"Leyden has no moderation. {_ELSEWHERE}",
    r"/v1/(messages/)?batches(/.*)?": "Leyden has no batch API. Send the requests side by side, and it batches them.",
    r"/v1/(files|uploads|vector_stores)(/.*)?": "Leyden stores no files. Put a document's text into the message.",
    r"/v1/(assistants|threads|conversations|fine_tuning)(/.*)?": "Leyden does not have this API. Use /v1/responses.",
    r"/v1/responses/input_tokens": "Leyden counts tokens at /tokenize and /v1/messages/count_tokens.",
    r"/v1/responses/.+": "Leyden has no routes below /v1/responses. A later request can still name a response.",
    r"/api/(chat|generate|tags|show|ps|version|pull)": "This is Ollama's API. Choose the client's OpenAI provider.",
    r"/api/v[01]/.*": "This is LM Studio's own API. Choose the client's OpenAI provider.",
    r"/(completion|infill|props|slots|apply-template)": "This is llama.cpp's own API. Use the routes below /v1.",
    r"/generate(_stream)?": "Leyden continues a text at /v1/completions.",
    r"/(chat/completions|completions|responses|messages|models)": "The client's base URL must end in /v1.",
    r"/v1/v1/.*": "This client adds /v1 itself, so its base URL must not end in it.",
}


def explanation(path: str) -> str:
    known = (words for pattern, words in _KNOWN.items() if re.fullmatch(pattern, path.removesuffix("/")))
    return f"Not Found: the route {path[:100]} is not supported. {next(known, '/openapi.json lists those that are.')}"
