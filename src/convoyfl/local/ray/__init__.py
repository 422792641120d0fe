"""`LocalRuntime(backend="ray")`: the simulated sites run in Ray actors."""
