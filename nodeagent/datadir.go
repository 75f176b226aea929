package nodeagent

import (
	"errors"
	"fmt"
	"os"
)

var errDataDirGone = errors.New("the data directory has gone from under the agent")

// HasRun reports whether an agent has run in a data directory.
func HasRun(dataDir string) bool {
	_, err := os.Stat(recordsPath(dataDir))
	return err == nil
}

// watchDataDir returns a check that fails, and calls gone, if the path of the data directory
// no longer leads to the directory that it does now, as when its file system has been unmounted.
func watchDataDir(path string, gone func(error)) (check func() error, err error) {
	first, err := os.Stat(path)
	if err != nil {
		return nil, err
	}
	return func() error {
		if now, err := os.Stat(path); err == nil && os.SameFile(first, now) {
			return nil
		}
		err := fmt.Errorf("%w; mount %s again", errDataDirGone, path)
		gone(err)
		return err
	}, nil
}
