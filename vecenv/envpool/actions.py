"""EnvPool's dict form of an action."""

from typing import Any


def unpack(action: dict[str, Any], env_id: Any) -> tuple[Any, Any]:
    if "action" not in action or set(action) - {"action", "env_id", "players"}:
        raise ValueError(f"A dict action has the keys 'action' and 'env_id'; found {list(action)}.")
    return action["action"], action.get("env_id") if env_id is None else env_id
