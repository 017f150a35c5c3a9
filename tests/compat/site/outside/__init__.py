"""Another package's plug-ins, written against the release 2f71b65.

Never adapt them to later source: their authors would not have. They inherit from no protocol, so
they have only the members that the release had.
"""

from collections import Counter

calls = Counter()
"""How often tokenmill has used each part."""
