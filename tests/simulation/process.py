"""What the simulated Director and Envoys have in common."""

from simulation.network import ALWAYS


class Process:
    """Only `disk` outlives a crash. Whatever it had planned dies with it."""

    def __init__(self, world):
        self.world = world
        self.disk = {}
        self.is_doomed = False  # to crash between two effects of one decision
        self.start()

    def start(self):
        raise NotImplementedError

    def crash(self):
        self.life.clear()
        self.core = None
        self.is_doomed = False

    def revive(self):
        if self.core is None:
            self.start()

    def meets_doom(self):
        """Whether a doomed process crashes at this point. If so, it starts again a little later."""
        if self.world.random.random() < 0.7:
            return False
        self.crash()
        self.world.after(self.world.delay(), ALWAYS, self.revive)
        return True
