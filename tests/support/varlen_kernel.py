"""A CPU implementation of torch's variable-length attention kernel."""

from itertools import pairwise

import torch
import torch.nn.functional as F


def make_fake_varlen_kernel(defect=None):
    """Return a CPU implementation of `varlen_attn` as documented, or one with the named defect."""

    def run_kernel(
        query, key, value, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, scale, window_size, **_
    ):
        if defect == "exception":
            raise RuntimeError("the kernel is not supported")
        assert max_seqlen_q >= cu_seqlens_q.diff().max() and max_seqlen_k >= cu_seqlens_k.diff().max()
        assert cu_seqlens_q[-1] == len(query) and cu_seqlens_k[-1] == len(key)
        if defect == "gradient":
            key = key.detach() + 0 * key
        outputs = []
        for query_range, key_range in zip(pairwise(cu_seqlens_q), pairwise(cu_seqlens_k), strict=True):
            queries = query[slice(*query_range)].transpose(0, 1)
            keys, values = (tensor[slice(*key_range)].transpose(0, 1) for tensor in (key, value))
            diagonal = 0 if defect == "alignment" else keys.shape[1] - queries.shape[1]
            mask = torch.ones(queries.shape[1], keys.shape[1], dtype=torch.bool).tril(diagonal)
            if window_size[0] >= 0 and defect != "window":
                mask = mask.triu(diagonal - window_size[0])
            output = F.scaled_dot_product_attention(queries, keys, values, mask, scale=scale, enable_gqa=True)
            outputs.append(output.transpose(0, 1))
        return torch.cat(outputs)

    return run_kernel
