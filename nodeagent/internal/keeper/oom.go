package keeper

import (
	"context"
	"sync"

	"golang.org/x/sys/unix"
)

// killOnOOM kills the main process if the kernel kills any other for lack of memory, so that
// a task never works on with a part missing. It does so until stop is called.
func (p *process) killOnOOM() (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var watcher sync.WaitGroup
	watcher.Go(func() {
		if p.oom.Wait(ctx) {
			_ = signalPidfd(p.pidfd, unix.SIGKILL) // It may have been the victim itself.
		}
	})
	return func() {
		cancel()
		watcher.Wait()
	}
}
