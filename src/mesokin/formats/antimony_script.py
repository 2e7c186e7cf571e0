"""Translates the Antimony on standard input. The argument is the folder that holds the package.

It prints the main model's name, all the models' names and the SBML, as JSON.
"""

import json
import sys


def main() -> None:
    sys.path.append(sys.argv[1])
    import antimony

    if antimony.loadAntimonyString(sys.stdin.buffer.read().decode()) >= 0:
        name = antimony.getMainModuleName()
        if sbml := antimony.getSBMLString(name):
            print("\n" + json.dumps([name, antimony.getModuleNames(), sbml]))
            return
    try:
        message = antimony.getLastError()
    except UnicodeDecodeError as error:  # it quotes single bytes of a character
        message = error.object.decode(errors="replace")
    sys.exit(" ".join(message.removeprefix("Error in model string, ").split()))


if __name__ == "__main__":
    main()
