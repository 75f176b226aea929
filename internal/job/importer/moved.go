// Package importer has the names that belong to packages imported, crontab and dkron.
package importer

import (
	"muster/internal/job/crontab"
	"muster/internal/job/dkron"
	"muster/internal/job/imported"
)

// These belong to package imported.
type (
	File    = imported.File
	Problem = imported.Problem
	Options = imported.Options
)

// These belong to packages crontab and dkron.
var (
	Crontab = crontab.Import
	Dkron   = dkron.Import
)
