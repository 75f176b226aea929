package allocrunner

import (
	"context"
	"errors"
	"fmt"
	"slices"
)

// admissionHook refuses a task that this node does not allow, and looks up its user.
// The leader checks the same when it places an alloc, but the node's flags may have changed since.
type admissionHook struct{ noHook }

func (admissionHook) prepareTask(_ context.Context, a *attempt) error {
	name := a.spec.DriverName()
	if name == "" {
		return fatalError{errors.New("this node does not have the task's driver; upgrade it")}
	}
	if !slices.Contains(a.config.Node.Info.Drivers, name) {
		return fatalError{fmt.Errorf("this node does not offer the %s driver", name)}
	}
	for _, need := range a.spec.Consents() {
		if !a.config.allows(need.Allow) {
			return fatalError{fmt.Errorf("%s needs a node with --allow %s", need.Setting, need.Allow)}
		}
	}

	user, err := a.driver.User(a.spec)
	if err != nil {
		return fatalError{err}
	}
	a.user = user
	return nil
}
