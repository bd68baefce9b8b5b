import json

CHAT, RAW = "/v1/chat/completions", "/v1/completions"


def request(custom_id, url=RAW, **body):
    body = body or {"prompt": f"sea {custom_id}", "max_tokens": 2}
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


def jsonl(lines):
    return "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)


def read(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def texts(records):
    return [(each["custom_id"], each["response"]["body"]["choices"][0]["text"]) for each in records]
