"""A watched command behaves as it does by itself. These commands import no torch."""

import json
import os
import pty
import signal
import subprocess
import sys

import psutil
import pytest

from support.sandbox import wait_until
from support.watched_jobs import ended_launches, watch, watch_command, watching


@pytest.mark.parametrize(
    ("ending", "status"), [("exit 42", 42), ("kill -TERM $$", -signal.SIGTERM)]
)
def test_input_output_and_exit_status_are_the_commands_own(tmp_path, without_torch, ending, status):
    script = f'cat; printf "%s|" "$@"; echo oops >&2; {ending}'
    arguments = "--help", "a b", "--", "--api-key=abcdef123456"
    options = {"input": "in\n", "env": os.environ | without_torch}
    done = watch(tmp_path, "sh", "-c", script, "sh", *arguments, **options)
    assert (done.returncode, done.stdout) == (status, "in\n" + "|".join(arguments) + "|")
    assert done.stderr == "expbench: recording this job in run\noops\n"
    (launch,) = ended_launches(tmp_path / "run")
    tells_status = tuple(map(int, os.uname().release.split(".")[:2])) >= (6, 15)
    assert launch["exit_status"] in ([status] if tells_status else [status, None])
    command = json.loads((tmp_path / "run/watch.json").read_text())["command"]
    assert command[-2:] == ["--", "--api-key=<hidden>"]


def test_it_inherits_its_terminal_signals_descriptors_and_variables(tmp_path):
    script = "test -t 0 && grep -E '^Sig(Ign|Blk)' /proc/self/status; ls /proc/self/fd; env"
    outer = ["env", "-i", f"PATH={os.environ['PATH']}", "sh", "-c", 'trap "" INT; exec "$@"', "sh"]
    leader, terminal = pty.openpty()
    bare, watched = (
        set(subprocess.check_output(outer + command, cwd=tmp_path, stdin=terminal).splitlines())
        for command in (["sh", "-c", script], watch_command("sh", "-c", script))
    )
    os.close(leader), os.close(terminal)
    assert any(line.startswith(b"SigIgn") for line in bare) and bare < watched
    assert {line.partition(b"=")[0].decode() for line in watched - bare} == {
        *("PYTHONPATH", "KINETO_LOG_LEVEL"),
        *("EXPBENCH_OBSERVER", "EXPBENCH_OBSERVER_DIR", "EXPBENCH_WATCH"),
    }


@pytest.mark.parametrize("is_killed", [False, True])
def test_its_companions_end_with_it_and_it_does_not_need_them(tmp_path, is_killed):
    def companions():
        processes = psutil.process_iter(["cmdline"])
        found = [x for x in processes if str(tmp_path / "run") in (x.info["cmdline"] or ())]
        return found and [found[0], found[0].parent()]

    with watching(tmp_path, "sh", "-c", "until test -e go; do sleep 0.02; done; exit 3") as job:
        beside = wait_until(companions)
        assert job not in beside and not set(beside) & set(job.children(recursive=True))
        if is_killed:
            for process in beside:
                process.kill()
        (tmp_path / "go").touch()
        assert job.wait() == 3

    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(has_ended, beside)))


def test_it_runs_unwatched_if_its_folder_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "script").write_text('echo "[$EXPBENCH_WATCH] $1"')  # with no #! line
    (tmp_path / "script").chmod(0o755)
    done = watch(tmp_path, "./script", "x", overrides=["hydra.run.dir=file/run"])
    assert (done.returncode, done.stdout) == (0, "[] x\n") and "runs unwatched" in done.stderr


def test_the_recorder_is_a_copy_that_leaves_the_scripts_own_imports_alone(tmp_path):
    code = "import sys, expbench; print(expbench.__file__, sys.modules['_expbench'].__file__)"
    own, copy = watch(tmp_path, sys.executable, "-c", code).stdout.split()
    assert copy.startswith(str(tmp_path / "run/recorder")) and not own.startswith(str(tmp_path))


def test_trace_says_when_there_is_no_job(tmp_path, cli):
    assert "is not the folder of a job" in cli("trace", ".").stderr
    watch(tmp_path, "true")
    done = cli("trace", "run")
    assert done.returncode == 2 and "The job has ended" in done.stderr
