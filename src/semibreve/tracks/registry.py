"""The tracks, in the leaderboard's order."""

from semibreve.tracks.base import TrackSpec
from semibreve.tracks.detection.spec import DETECTION
from semibreve.tracks.enhancement.spec import ENHANCEMENT
from semibreve.tracks.reading.spec import READING
from semibreve.tracks.tagging.spec import TAGGING

TRACKS: dict[str, TrackSpec] = {track.name: track for track in [TAGGING, ENHANCEMENT, READING, DETECTION]}
