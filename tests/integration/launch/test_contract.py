"""One contract for every backend. `launch/contract.py` has the gradients, with means worked by hand."""

import pytest
from support import LOSSLESS, SHARDED, first_of

from bench.config.hydra_config import single
from bench.launch.contract import contract_claims


@pytest.mark.parametrize(
    "choice",
    [
        *(f"backend={name}" for name in ["serial", *LOSSLESS, "ddp_fp16", "ddp_powersgd"]),
        *first_of(f"backend={name} backend.compression=fp16" for name in LOSSLESS if name != "ddp"),
        *first_of(
            f"backend={name} reduction=exact" for name in ("ddp", "serial", "allreduce", "bucketed", "byteps")
        ),
        *first_of(f"backend={name}" for name in ["fsdp", "fsdp backend.shard=1", *SHARDED[1:]]),
        "backend=byteps nproc_per_node=[2,1] nodes=2 backend.bucket_mb=1e-6",
        *first_of(f"backend={name} backend.bucket_mb=1e-6" for name in ("bucketed", "ddp", "byteps")),
    ],
)
def test_every_clause_holds(choice):
    claims = contract_claims(single(choice.split(), None).config)
    assert [claim.text for claim in claims if not claim.holds] == []
    assert len(claims) == 7
