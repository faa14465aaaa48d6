import torch

from rdpo_lightning.internals.dynamo import configure_compiler, mark_dynamic


def test_marked_dimension_and_named_input_compile_once():
    graphs = []

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph.forward)
    def repeat(values, repeat_count):
        return values.repeat(repeat_count)

    for size in (3, 5, 8):
        values = torch.ones(size)
        mark_dynamic(values, 0)
        with configure_compiler(".*repeat_count.*", recompile_limit=4):
            assert len(repeat(values, size + 1)) == size * (size + 1)
    assert len(graphs) == 1
