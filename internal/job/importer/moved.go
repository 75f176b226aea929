// Package importer has the names that belong to packages imported, crontab and dkron.
package importer

import (
	"muster/internal/job/crontab"
	"muster/internal/job/dkron"
	"muster/internal/job/imported"
)

type (
	// File belongs to package imported.
	File = imported.File
	// Problem belongs to package imported.
	Problem = imported.Problem
	// Options belongs to package imported.
	Options = imported.Options
)

// These belong to packages crontab and dkron.
var (
	Crontab = crontab.Import
	Dkron   = dkron.Import
)
