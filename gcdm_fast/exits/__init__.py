"""Who leaves at which exit, and with what answer: rules, thresholds, promises and policies."""

from gcdm_fast.exits.outcomes import Outcomes
from gcdm_fast.exits.policy import ExitPolicy, fingerprint, load_policy, save_policy
from gcdm_fast.exits.rule import ExitRule

__all__ = ["ExitPolicy", "ExitRule", "Outcomes", "fingerprint", "load_policy", "save_policy"]
