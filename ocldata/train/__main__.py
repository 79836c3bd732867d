import os

from ocldata.train import main

if __name__ == "__main__":  # Spawned workers import this module.
    # torch's OpenMP threads busy-wait by default, which starves workers and other jobs on the same cores.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # Read when torch is imported, which is later.
    main()
