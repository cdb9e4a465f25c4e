"""Runs rabbitmq-env.conf, which is a shell script, and collects the variables it sets."""

import os
import re
import subprocess
from collections.abc import Mapping

from broker.config.errors import ConfigError, Origin

TIMEOUT_S = 10
# dash writes "sh: 3: cause" and bash "sh: line 3: cause".
_SHELL_COMPLAINT = re.compile(r"^sh: (?:line )?(\d+): (.*)$", re.MULTILINE)


def run_env_file(path: str, script: str, variables: Mapping[str, str]) -> dict[str, str]:
    """Every variable as it stands after the script."""
    # The opening shares the script's first line, so that the shell's line numbers are the file's.
    program = f"set -a; {{ :; {script}\n\n}} </dev/null >/dev/null; command -p env -0\n"
    try:
        shell = subprocess.run(
            ["sh"],
            executable="/bin/sh",
            input=program.encode(),
            env=variables,
            capture_output=True,
            timeout=TIMEOUT_S,
        )
    except subprocess.TimeoutExpired as error:
        raise ConfigError(f"the script did not finish within {TIMEOUT_S} s", Origin(path)) from error
    except OSError as error:
        raise ConfigError(f"/bin/sh is needed to run this file: {error.strerror}", Origin(path)) from error

    finished = shell.returncode == 0 and bool(shell.stdout)
    for line, cause in _SHELL_COMPLAINT.findall(os.fsdecode(shell.stderr)):
        origin = Origin(path, min(int(line), len(script.splitlines())))
        # The shell goes on after "NODE_PORT = 5673", and the node would start without the setting.
        if cause.endswith("not found"):
            # The command is not named: after "DEFAULT_PASS= secret", it is the password.
            raise ConfigError(
                "no such command or file; a variable is set as NAME=value, with no spaces", origin
            )
        if not finished:
            raise ConfigError(cause, origin)
    if not finished:
        raise ConfigError(f"the script exited early, with status {shell.returncode}", Origin(path))
    pairs = (entry.partition("=") for entry in os.fsdecode(shell.stdout).split("\0") if entry)
    return {name: value for name, _, value in pairs}
