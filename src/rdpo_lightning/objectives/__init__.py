"""Per-pair losses. Pure torch."""

from .base import ExtraColumn, Objective, PairScores, dpo_loss
from .baselines import DPO, IPO, LDDPO, RDPO, VPO, APODown, APOZero, CalDPO, Hinge
from .mix import Mix
from .noise import CDPO, ROPO, UDPO, Chowdhury, DrDPO, VoteVPO
from .reference_free import ORPO, BradleyTerry, ChosenLikelihood, SimPO

# The values of --model.objective. The SFT and reward modules set their reference-free objectives directly.
OBJECTIVES: dict[str, type[Objective]] = {
    "dpo": DPO,
    "rdpo": RDPO,
    "ipo": IPO,
    "cal_dpo": CalDPO,
    "vpo": VPO,
    "hinge": Hinge,
    "cdpo": CDPO,
    "chowdhury": Chowdhury,
    "dr_dpo": DrDPO,
    "ropo": ROPO,
    "vote_vpo": VoteVPO,
    "udpo": UDPO,
    "apo_zero": APOZero,
    "apo_down": APODown,
    "ld_dpo": LDDPO,
    "simpo": SimPO,
    "orpo": ORPO,
    "mix": Mix,
}
__all__ = [
    "CDPO",
    "DPO",
    "IPO",
    "LDDPO",
    "OBJECTIVES",
    "ORPO",
    "RDPO",
    "ROPO",
    "UDPO",
    "VPO",
    "APODown",
    "APOZero",
    "BradleyTerry",
    "CalDPO",
    "ChosenLikelihood",
    "Chowdhury",
    "DrDPO",
    "ExtraColumn",
    "Hinge",
    "Mix",
    "Objective",
    "PairScores",
    "SimPO",
    "VoteVPO",
    "dpo_loss",
]
