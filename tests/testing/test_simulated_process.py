"""What simulate does to a whole process: its start, its children and its exit."""

from tests.support import run_python


def test_after_a_backward_it_is_too_late_and_torch_is_left_alone():
    run_python("""
        import sys, torch, devres.testing
        assert "pytest" not in sys.modules
        import pytest
        accelerator = torch.accelerator.current_accelerator()
        with pytest.raises(RuntimeError, match="call simulate"):
            devres.testing.set_capacity("sim:0", 1)
        torch.ones(1, requires_grad=True).sum().backward()
        with pytest.raises(RuntimeError, match="too late: backward.*top of the script"):
            devres.testing.simulate(2)
        assert torch.accelerator.current_accelerator() == accelerator
        if not torch.accelerator.is_available():
            ramp = devres.resource(lambda device: torch.arange(3.0))
            with pytest.warns(UserWarning, match="only cpu.*simulate"):
                devres.testing.check_resource(ramp, lambda plan, device: plan * 2)
    """)


def test_devices_can_be_added_until_the_first_backward_and_survive_a_fork():
    run_python("""
        import multiprocessing, pytest, torch
        from devres.testing import simulate

        def gradient():
            x = torch.ones(2, device="sim:63", requires_grad=True)
            (3 * x).sum().backward()
            assert x.grad.tolist() == [3, 3]

        def forward():
            assert (inherited + torch.ones(2).pin_memory().to("sim:1")).tolist() == [2, 2]

        def exit_code_of_child(work):
            child = multiprocessing.get_context("fork").Process(target=work)
            child.start()
            child.join()
            return child.exitcode

        simulate(2)
        assert len(set(simulate(64))) == torch.accelerator.device_count() == 64
        inherited = torch.ones(2, device="sim:1")
        assert exit_code_of_child(gradient) == 0
        gradient()
        assert exit_code_of_child(forward) == 0
    """)


def test_exiting_straight_after_backward_does_not_abort():
    # One core, and a GIL that is never handed over, leave an autograd thread waiting for it as
    # Python finalizes. Without the drain at exit, about half of these children abort.
    result = run_python("""
        import gc, os, sys, torch
        from devres.testing import simulate

        simulate(2)
        gc.freeze()
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        for _ in range(50 if os.environ.get("DEVRES_SOAK") else 5):
            if os.fork() == 0:
                x = torch.ones(2, device="sim:1", requires_grad=True)
                x.sum().backward()
                sys.setswitchinterval(10)
                x.sum().backward()
                sys.exit()
            assert os.wait()[1] == 0
    """)
    assert result.stderr == ""
