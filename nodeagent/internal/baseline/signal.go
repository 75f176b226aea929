package baseline

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	lastSignal = 64
	sigsetSize = lastSignal / 8
	sigIgnore  = 1
)

// sigaction has room for the kernel's struct of that name. Its zero value is a signal's default action.
type sigaction struct {
	handler uintptr
	_       [4]uint64
}

// resetIgnoredSignals gives each ignored signal its default action, since it would stay ignored over an exec.
// Package os/signal cannot do that: it restores the action that the process began with.
func resetIgnoredSignals() {
	for signal := uintptr(1); signal <= lastSignal; signal++ {
		var current sigaction
		rtSigaction(signal, nil, &current)
		if current.handler == sigIgnore {
			rtSigaction(signal, &sigaction{}, nil)
		}
	}
}

func rtSigaction(signal uintptr, set, get *sigaction) {
	_, _, _ = unix.RawSyscall6(unix.SYS_RT_SIGACTION,
		signal, uintptr(unsafe.Pointer(set)), uintptr(unsafe.Pointer(get)), sigsetSize, 0, 0)
}
