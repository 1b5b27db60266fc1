"""The main module of a process that a job's function starts as a copy of itself.

`multiprocessing` imports it as `__mp_main__`. A framework that starts its other ranks by running
the script again, as Lightning does, runs it as `__main__`.
"""

from farside.node.function.call import call_again, define_again

if __name__ == "__mp_main__":
    define_again(globals())
elif __name__ == "__main__":
    call_again(globals())
