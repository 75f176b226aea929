package baseline

import (
	"os"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// TaskOOMScore is the oom_score_adj of a task. The kernel reckons as if the task had nine tenths
// of the host's memory on top of its own, and so kills the largest task before anything else.
const TaskOOMScore = 900

const oomScoreFile = "/proc/self/oom_score_adj"

// SetTaskOOMScore gives TaskOOMScore to a process that is about to become a task.
func SetTaskOOMScore() { writeOOMScore(TaskOOMScore) }

// raised is the state of RaiseOOMScore.
var raised struct {
	sync.Mutex
	holders int
}

// RaiseOOMScore gives this process TaskOOMScore, for a child to inherit, until every caller has
// called lower. To set the child's after the fork would miss what the child has started by then.
// Neither step needs privilege.
func RaiseOOMScore() (lower func()) {
	raised.Lock()
	defer raised.Unlock()
	if raised.holders == 0 {
		ownOOMScore() // This is its last chance to be read.
		writeOOMScore(TaskOOMScore)
	}
	raised.holders++

	return func() {
		raised.Lock()
		defer raised.Unlock()
		raised.holders--
		if raised.holders == 0 {
			writeOOMScore(ownOOMScore())
		}
	}
}

var ownOOMScore = sync.OnceValue(readOOMScore)

func readOOMScore() int {
	text, _ := os.ReadFile(oomScoreFile)
	score, _ := strconv.Atoi(strings.TrimSpace(string(text)))
	return score
}

// writeOOMScore avoids os.File, which takes five more system calls to be set up for polling.
func writeOOMScore(score int) {
	fd, err := unix.Open(oomScoreFile, unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return
	}
	defer unix.Close(fd)
	_, _ = unix.Write(fd, []byte(strconv.Itoa(score)))
}
