"""Shares attention heads among the ranks of a TP group."""

from dataclasses import dataclass

from hf_autotp.plan.layout import Layout, even_spans


@dataclass(frozen=True)
class Heads:
    """Each rank's query and key-value heads. Every query head sits with the key-value head that it reads."""

    query: Layout
    key_value: Layout

    def queries_per_key_value(self, rank: int) -> int:
        return self.query.sizes[rank] // self.key_value.sizes[rank]

    def grouped(self) -> Layout:
        """For a fused weight in which each key head and value head follow the query heads that read them."""
        readers = self.query.total // self.key_value.total
        if not self.key_value.has_copies:
            return self.key_value.scaled(readers + 2)
        runs = []
        for queries, (head,) in zip(self.query.spans, self.key_value.spans, strict=True):
            end = (head + 1) * (readers + 2)
            runs.append((range(queries.start + 2 * head, queries.stop + 2 * head), range(end - 2, end)))
        return Layout(0, tuple(runs))


def split_heads(query_heads: int, key_value_heads: int, tp_size: int) -> Heads:
    """Deal out whole key-value heads. With more ranks than those, ranks copy one and share its query heads."""
    if tp_size > query_heads:
        raise ValueError(
            f"autotp_size={tp_size} is more than the model's {query_heads} attention heads, so some ranks would have "
            f"none. Use an autotp_size of at most {query_heads}; the other ranks then add data parallelism."
        )
    readers = query_heads // key_value_heads
    if tp_size <= key_value_heads:
        key_value = Layout.of(even_spans(key_value_heads, tp_size))
        return Heads(key_value.scaled(readers), key_value)
    query_spans, key_value_spans = [], []
    for head, holders in enumerate(even_spans(tp_size, key_value_heads)):
        for span in even_spans(readers, len(holders)):
            query_spans.append(range(head * readers + span.start, head * readers + span.stop))
            key_value_spans.append(range(head, head + 1))
    return Heads(Layout.of(query_spans), Layout.of(key_value_spans))
