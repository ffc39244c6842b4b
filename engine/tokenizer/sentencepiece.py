"""SentencePiece BPE, as in Llama 2 and Mistral 7B. GGUF stores its pieces' scores, and no merges."""

import heapq

from ntbench.engine.tokenizer.vocabulary import TokenType, Vocabulary

SPACE = "▁"
BYTE_PIECES = {f"<0x{byte:02X}>": byte for byte in range(256)}


class SentencePiece:
    adds_bos = True

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._scores = vocabulary.per_token("scores", 0.0)
        self._prefix = " " if vocabulary.fields.flag("add_space_prefix", True) else ""
        unknown = vocabulary.token("unknown_token_id") or 0
        self._byte_ids = [vocabulary.ids.get(piece, unknown) for piece in BYTE_PIECES]

    def encode(self, text: str) -> list[int]:
        known = self._vocabulary.ids
        ids = []
        for piece in self._merge((self._prefix + text).replace(" ", SPACE)):
            ids += [known[piece]] if piece in known else [self._byte_ids[byte] for byte in piece.encode()]
        return ids

    def token_bytes(self, token: int) -> bytes:
        piece = self._vocabulary.tokens[token]
        if self._vocabulary.types[token] == TokenType.BYTE and piece in BYTE_PIECES:
            return bytes([BYTE_PIECES[piece]])
        return piece.replace(SPACE, " ").encode()

    def _merge(self, text: str) -> list[str]:
        """Join neighbours for as long as they make a piece: the best score first, then the leftmost."""
        known, length = self._vocabulary.ids, len(text)
        # A piece is known by where it starts. One that has been swallowed has an end of 0.
        ends = list(range(1, length + 1))
        starts_before = list(range(-1, length))
        candidates: list[tuple[float, int, int]] = []

        def offer(start: int) -> None:
            if start >= 0 and ends[start] < length:
                end = ends[ends[start]]
                if (token := known.get(text[start:end])) is not None:
                    heapq.heappush(candidates, (-self._scores[token], start, end))

        for start in range(length):
            offer(start)
        while candidates:
            _, start, end = heapq.heappop(candidates)
            middle = ends[start]
            if 0 < middle < length and ends[middle] == end:
                ends[start], ends[middle], starts_before[end] = end, 0, start
                offer(starts_before[start])
                offer(start)
        return [text[start:end] for start, end in enumerate(ends) if end]
