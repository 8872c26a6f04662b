"""Safe YAML reading, for configs and saved plans."""

from pathlib import Path
from typing import Any

import yaml

from fp8cli.errors import UsageError, first_line


class _StrictLoader(yaml.SafeLoader):
    """Refuses a repeated key, of which plain YAML keeps the last without a word."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_mapping(path: Path) -> dict[Any, Any]:
    try:
        # From bytes, PyYAML tells UTF-8 from UTF-16 by the byte-order mark.
        content = yaml.load(path.read_bytes(), _StrictLoader)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(f"{path}{line}: {error.problem}. Mend the YAML there.") from error
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not YAML text ({first_line(error)}). Save it as UTF-8.") from error
    if content is None:
        return {}
    if not isinstance(content, dict):
        raise UsageError(f"{path} must hold 'key: value' lines at its top level.")
    return content
