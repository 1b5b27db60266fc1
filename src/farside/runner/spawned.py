"""The main module of a child that a job's function starts by `spawn` or `forkserver`."""

from farside.runner.call import define_again

if __name__ == "__mp_main__":
    define_again(globals())
