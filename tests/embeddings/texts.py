TEXTS = [
    "The sea, at last.",
    "",
    "Café  and\nthe  SEA? yes: 世界",
    "no " * 150 + "and yes",
    " ".join(f"{chr(97 + i % 26)}at" for i in range(40)),
]
QUERY = "Where is the sea?"
DOCUMENTS = [*TEXTS[:3], "no " * 110, "the end."]
